"""Simulated workers, and clients that go through them as a router would, checking every token."""

import random
from collections import Counter

from msgspec.structs import replace

from kvferry.engine import Failed, HandoffEnded, Issued, RefusedError
from kvferry.handoff import Failure
from tests.simulation.clock import Clock
from tests.simulation.fabric import Network
from tests.simulation.model import reference
from tests.simulation.node import Node, leftovers
from tests.simulation.store import Medium, scaled_down

_LIMIT_S = 300
_QUIET_S = 15


class Client:
    """`ending` is None until the request has ended, and then says how."""

    def __init__(self, cluster, request, decode, prefill, order):
        self.request = request
        self.tokens = [[] for _ in range(request.n)]
        self.ending = self.ended_at = self.ticket = None
        self.stop_after = {}
        """For a choice, the number of tokens at which a stop string is found."""
        self._cluster = cluster
        self._decode, self._prefill, self._order = decode, prefill, order
        self.lender = None
        """A worker that is first asked for what it has cached of the prompt."""
        self._unfinished = set(range(request.n))
        self._at = self._prefilled = None
        groups, seed = cluster.nodes[decode].settings.groups, request.sampling.seed or 0
        self._expected = [
            reference(groups, request.prompt, request.max_tokens, seed + i)
            for i in range(request.n)
        ]

    @property
    def conversation(self):
        return self.request.prompt + self._expected[0]

    def start(self):
        if self.lender is None:
            self._begin(None)
            return
        node, request, prefixes = self._cluster.nodes[self.lender], self.request, []
        node.later(lambda: prefixes.append(node.scheduler.lend(request.prompt, request.salt)))
        self._cluster.clock.after(0.12, lambda: self._begin(next(iter(prefixes), None)))

    def _begin(self, prefix):
        request = replace(self.request, prefix=prefix)
        if self._prefill is None:
            self._send(self._decode, request)
        else:
            self._send(self._prefill, replace(request, send=self._order))

    def disconnect(self):
        if self.ending is None:
            for node, request_id in filter(None, (self._at or self._prefilled,)):
                node.cancel(request_id)
            self._end("disconnected")

    def lose(self, node):
        if self.ending is None and self._at and self._at[0] is node:
            self._end("lost")

    def hear(self, output):
        if self.ending is not None:
            return
        if isinstance(output, Failed):
            self._end(output.cause)
        elif isinstance(output, Issued):
            self.ticket, self._prefilled, self._at = output.ticket, self._at, None
            request = replace(self.request, ticket=output.ticket)
            delay_s = self._cluster.network.delay_s()
            self._cluster.clock.after(delay_s, self._send, self._decode, request)
        elif output.choice in self._unfinished:
            self._take(output)

    def _take(self, token):
        tokens, expected = self.tokens[token.choice], self._expected[token.choice]
        tokens.append(token.token)
        assert tokens == expected[: len(tokens)], "a wrong token was generated"
        is_over = tokens == expected or token.token in self.request.stop_tokens
        assert (token.finish_reason is not None) == is_over, "a choice ended wrongly"
        if len(tokens) == self.stop_after.get(token.choice):
            self._at[0].cancel(token.request_id, token.choice)
        elif not token.finish_reason:
            return
        self._unfinished.remove(token.choice)
        if not self._unfinished:
            self._end("served")

    def _send(self, name, request):
        node = self._cluster.nodes[name]
        if self.ending is None and not node.process.is_alive:
            self._end("lost")  # and nobody declines the ticket
        elif self.ending is None:
            self._at = (node, None)
            node.process.after(0, self._arrive, node, request)

    def _arrive(self, node, request):
        try:
            if self.ending is None:
                self._at = (node, node.submit(request))
                self._cluster.listeners[self._at] = self
                return
        except RefusedError:
            self._end("refused")
        if request.ticket:
            node.transceiver.decline(request.ticket)

    def _end(self, ending):
        self.ending, self.ended_at = ending, self._cluster.clock.now
        self._cluster.num_open -= 1
        self._cluster.counts[ending] += 1


class Cluster:
    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.clock = Clock()
        self.network = Network(self.rng)
        self.medium = Medium(self.network)
        self.nodes = {}
        self.lives = []
        self.clients = []
        self.listeners = {}
        self.num_open = 0
        self.counts = Counter()

    def __enter__(self):
        self._scaling = scaled_down()
        self._scaling.__enter__()
        return self

    def __exit__(self, *_):
        self._scaling.__exit__(None, None, None)
        for node in self.lives:
            node.cache.close()

    def start(self, name, settings):
        node = Node(name, settings, self.clock, self.network, self._route, self.medium)
        self.nodes[name] = node
        self.lives.append(node)
        return node

    def crash(self, name, down_s):
        node = self.nodes[name]
        if node.process.is_alive:
            node.kill()
            for client in self.clients:
                client.lose(node)
            self.clock.after(down_s, self.start, name, node.settings)

    def send(self, request, decode, prefill=None, order=None, after_s=0.0):
        self.clients.append(client := Client(self, request, decode, prefill, order))
        self.num_open += 1
        self.clock.after(after_s, client.start)
        return client

    def run(self, until):
        assert self.clock.run(until, _LIMIT_S), f"something never ends: {self._describe()}"

    def finish(self):
        """Every request must end, and every worker end clean."""
        self.run(lambda: not self.num_open and all(node.is_idle for node in self._living()))
        for node in self._living():
            node.check_clean()

    def check_quiet(self):
        """Soon no transceiver holds anything, and no two workers have more than one link."""

        def find_left():
            # If both of its workers died at once, nobody is left to mark a link as closed.
            ends = [
                end
                for end in self.network.links()
                if end.process.is_alive or end.peer.process.is_alive
            ]
            pairs = {frozenset((end.fabric, end.peer.fabric)) for end in ends}
            left = [kind for n in self._living() for kind in leftovers(n.transceiver, n.fabric)]
            return left + ["spare links"] * (len(ends) > len(pairs))

        assert self.clock.run(lambda: not find_left(), _QUIET_S), f"not clean: {find_left()}"

    def _living(self):
        return (node for node in self.nodes.values() if node.process.is_alive)

    def _route(self, node, output):
        if not isinstance(output, HandoffEnded):
            self.listeners[node, output.request_id].hear(output)
        elif isinstance(output.outcome, Failure):
            self.counts[output.outcome.cause.value] += 1
            self.counts["quarantined"] += bool(node.scheduler.stats().quarantined_handoffs)
        else:
            self.counts[output.direction] += 1

    def _describe(self):
        return {node.name: node.scheduler.stats() for node in self._living()}
