"""The connector's half in vLLM's scheduler process: it has the requests, but no KV.

arrive ─► count_missing … ─► allocated ─► loaded           a request that brings a ticket
arrive ─► allocated ─► finish ─► a ticket for the reply    a request for remote decode

A request with no ticket takes the first path too, if the store has a part of its prompt.

A proxy that calls both servers at once gives them a label, from which each makes the ticket.
"""

from __future__ import annotations

import logging
import math
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kvferry.handoff import Prompt
from kvferry.handoff.ticket import labelled_ticket
from kvferry.integrations.vllm.commands import (
    Cancel,
    Command,
    Decline,
    Expect,
    Fetch,
    Load,
    Offer,
    Publish,
    Skip,
    StoreReport,
)
from kvferry.integrations.vllm.store.lookups import Lookups
from kvferry.integrations.vllm.store.saves import Saves, Snapshots
from kvferry.integrations.vllm.tables import BlockTable
from kvferry.transport.handshake import PROTOCOL_VERSION

if TYPE_CHECKING:
    from vllm.v1.request import Request

log = logging.getLogger(__name__)

_LATER_CHOICE = re.compile(r"[1-9]\d*_(.+)", re.DOTALL)
"""vLLM runs `n` choices as the requests `0_ID`, `1_ID` and so on, all with the one ticket."""


class Vllm(Protocol):
    """What the scheduler's half asks of vLLM."""

    def cut_prompt(self, request: Request, length: int) -> None: ...

    def cache_all_but(self, request: Request, blocks: set[int]) -> None:
        """Put the tokens that a request has loaded in the prefix cache, without these blocks."""

    def start_over(self, request: Request, num_good: int) -> None:
        """Take back a loading request's blocks, and leave its first tokens in the prefix cache."""


class SchedulerHalf:
    def __init__(
        self,
        key: bytes,
        source: str,
        tables: Sequence[BlockTable],
        vllm: Vllm,
        *,
        sends: bool,
        loads: bool,
        draft_lookahead: int = 0,
        needs_zeros: bool = False,
        lookups: Lookups | None = None,
        saves: Saves | None = None,
    ) -> None:
        """`source` is a ticket for no tokens, which names this engine's model and ranks.

        A drafter's KV for a token depends on the `draft_lookahead` tokens after it.
        With `needs_zeros`, a new block may hold another group's bytes, which can read as NaN.
        A server with a store has `lookups` and `saves`.
        """
        self._key, self._source, self._tables, self._vllm = key, source, tables, vllm
        self._sends, self._loads, self._needs_zeros = sends, loads, needs_zeros
        self._num_left_to_decode = max(1, draft_lookahead - 1)
        # Past that point prefill would overwrite recurrent state, free the window's first block,
        # or write a drafter's KV from tokens that are only drafts.
        self._stops_early = draft_lookahead > 1 or any(each.lifetime != "full" for each in tables)
        self._commands: list[Command] = []
        self._prefilling: dict[str, Prompt] = {}
        self._tickets: dict[str, str] = {}
        """Of the requests that are prefilling, those whose tickets are on offer."""
        self._expected: dict[str, int] = {}
        """The number of tokens on offer to each request that has no blocks yet."""
        self._loading: dict[str, tuple[Request, set[int]]] = {}
        """Each with the blocks that must stay out of the prefix cache."""
        self._has_warned_of_version = False
        self._lookups, self._saves = lookups, saves
        self._fetching: dict[str, float] = {}
        """The loads from the store. If one fell short, the fewest tokens that any rank holds."""
        self._is_short_of_blocks = self._is_unallocated = False

    def arrive(self, request: Request) -> None:
        """Claim its ticket now, so that the lease is renewed however long the request queues."""
        params, request_id = request.kv_transfer_params or {}, request.request_id
        has_ticket = params.get("do_remote_prefill") and not _LATER_CHOICE.fullmatch(request_id)
        is_wanted = self._sends and params.get("do_remote_decode")
        prompt = self._prompt(request) if is_wanted or has_ticket else None
        ticket = self._usable_ticket(params, prompt) if has_ticket else None
        if is_wanted and prompt is not None:
            self._prefilling[request_id] = prompt
            if self._stops_early:
                self._vllm.cut_prompt(request, len(prompt.tokens))
                prompt = None  # a load would leave it no token to run
        if ticket is None:
            return
        if request.abort_immediately or not self._loads or prompt is None:
            self._commands.append(Decline(ticket))
        else:
            self._expected[request_id] = len(prompt.tokens)
            self._commands.append(Expect(request_id, ticket, prompt))

    def count_missing(self, request: Request, num_cached: int) -> int | None:
        """The tokens to load. None asks vLLM to ask again later."""
        request_id, lookups = request.request_id, self._lookups
        if choice := _LATER_CHOICE.fullmatch(request_id):
            first = f"0_{choice[1]}"  # what it loads, the others find in the prefix cache
            if first in self._expected or first in self._loading or first in (lookups or ()):
                return None
        if lookups is None or request_id in self._expected:
            num_missing: int | None = max(self._expected.get(request_id, 0) - num_cached, 0)
        else:
            num_missing = lookups.count_missing(request, num_cached)
        # vLLM does not say when a request gets no blocks. It only does not call `allocated`.
        self._is_unallocated = num_missing is not None
        return num_missing

    def is_fetching(self, request_id: str) -> bool:
        return request_id in self._fetching

    def has_saves(self) -> bool:
        return bool(self._saves)

    def ask_for_blocks(self) -> bool:
        """A running request lacks blocks. Return whether saves will soon give some back."""
        self._is_short_of_blocks = True
        return self.has_saves()

    def allocated(self, request: Request, blocks: Sequence[list[int]], num_missing: int) -> None:
        """A ticket is good once: after a failure or a preemption, vLLM computes the prompt."""
        request_id = request.request_id
        label = (request.kv_transfer_params or {}).get("label")
        if request_id in self._prefilling and isinstance(label, str):
            self._offer(request_id, label)  # or decode's claim would not outlast a long prefill
        self._is_unallocated = False
        if self._saves is not None:
            self._saves.admit(request, is_loading=bool(num_missing))
        lookup = self._lookups.take(request_id) if self._lookups else None
        if (end := self._expected.pop(request_id, None)) is not None:
            if num_missing:
                load = self._begin_load(request, blocks, end - num_missing, end)
                self._commands.append(Load(request_id, *load))
            else:
                self._commands.append(Skip(request_id, end))
        elif lookup and num_missing:
            hit, end = lookup.job.result(), lookup.start + num_missing
            hit = hit if hit and hit.num_tokens == end else None
            load = self._begin_load(request, blocks, lookup.start, end)
            self._fetching[request_id] = math.inf
            self._commands.append(Fetch(request_id, lookup.prompt, hit, *load))

    def hear(self, report: StoreReport) -> None:
        """A rank's report comes no later than its word that the request has been received."""
        for request_id, num_good in report.fell_short:
            if request_id in self._fetching:
                self._fetching[request_id] = min(self._fetching[request_id], num_good)
        if self._saves is not None:
            self._saves.ended(report.saved)

    def loaded(self, finished: Iterable[str], failed: Iterable[str]) -> None:
        """One rank's failure may be reported before all ranks have finished."""
        for request_id in failed:
            self._cache_nothing(request_id)
        for request_id in finished:
            request, incomplete = self._loading.pop(request_id, (None, None))
            num_good = self._fetching.pop(request_id, math.inf)
            if self._lookups and num_good < math.inf:
                # Reporting a failure would leave the request to `kv_load_failure_policy`.
                unit = math.lcm(*(table.block_size for table in self._tables))
                self._vllm.start_over(request, int(num_good) // unit * unit)
                self._lookups.give_up(request_id)
            elif incomplete:
                self._vllm.cache_all_but(request, incomplete)

    def finish(self, request: Request, blocks: Sequence[list[int]]) -> dict[str, Any] | None:
        """Returns the reply's `kv_transfer_params`, if vLLM is to keep the blocks for decode."""
        request_id, params = request.request_id, None
        self._fetching.pop(request_id, None)
        if self._lookups:
            self._lookups.finish(request_id)
        if self._saves is not None:
            self._saves.finish(request, blocks)
        if self._expected.pop(request_id, None) is not None or request_id in self._loading:
            self._cache_nothing(request_id)
            self._commands.append(Cancel(request_id))
        elif end := self._num_to_send(request):
            ticket = self._offer(request_id, secrets.token_hex(16))
            self._commands.append(Publish(request_id, self._to_move(blocks, end), end))
            params = {
                "do_remote_prefill": True,
                "ticket": ticket,
                "source": self._source,
                "handoff_protocol": PROTOCOL_VERSION,
            }
        self._prefilling.pop(request_id, None)
        if self._tickets.pop(request_id, None) and params is None:
            self._commands.append(Cancel(request_id))
        return params

    def take_commands(
        self,
        num_scheduled: Mapping[str, int] | None = None,
        snapshots: Mapping[str, Snapshots] | None = None,
    ) -> list[Command]:
        """End a step, in which each request runs its `num_scheduled` tokens."""
        commands, self._commands = self._commands, []
        if self._lookups:
            self._lookups.end_step()
        if self._saves is not None:
            is_short = self._is_short_of_blocks or self._is_unallocated
            commands += self._saves.step(num_scheduled or {}, snapshots or {}, is_short)
        self._is_short_of_blocks = self._is_unallocated = False
        return commands

    def _begin_load(
        self, request: Request, blocks: Sequence[list[int]], start: int, end: int
    ) -> tuple[list[list[int]], int, list[list[int]]]:
        """Return a command's `blocks`, `start` and `to_zero`."""
        tables = list(zip(self._tables, blocks, strict=True))
        incomplete = {n for table, own in tables for n in table.behind_window(own, start, end)}
        self._loading[request.request_id] = request, incomplete
        to_zero = [t.partly_filled(own, start, end) for t, own in tables if self._needs_zeros]
        return self._to_move(blocks, end), start, to_zero

    def _offer(self, request_id: str, label: str) -> str:
        """Return the request's ticket, which is made from `label` unless it has one already."""
        if request_id not in self._tickets:
            prompt = self._prefilling[request_id]
            self._tickets[request_id] = labelled_ticket(self._key, self._source, label, prompt)
            self._commands.append(Offer(request_id, self._tickets[request_id]))
        return self._tickets[request_id]

    def _num_to_send(self, request: Request) -> int:
        """For how many of its tokens a finished request has KV that decode is to fetch."""
        prompt = self._prefilling.get(request.request_id)
        has_answered = request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")
        if prompt is None or not has_answered:
            return 0
        end, computed = len(prompt.tokens), request.num_computed_tokens
        return 0 if computed < end or (computed > end and self._stops_early) else end

    def _usable_ticket(self, params: dict[str, Any], prompt: Prompt | None) -> Any:
        """Return None for a ticket from another version, so that vLLM computes the prompt.

        Its source would refuse us, and by default vLLM fails a request whose load fails.
        """
        # kvferry's router uses the second name, which connectors of version 1 do not read.
        ticket = params.get("ticket", params.get("versioned_ticket"))
        if ticket is None and "source" in params and isinstance(params.get("label"), str):
            named = params["source"], params["label"], prompt or Prompt(())
            ticket = labelled_ticket(self._key, *named)
        version = params.get("handoff_protocol")
        if ticket is None or version in (None, PROTOCOL_VERSION):
            return ticket
        if not self._has_warned_of_version:
            self._has_warned_of_version = True
            log.warning(
                "a prefill server speaks version %.20r of the hand-off protocol and this one "
                "speaks %d, so its prompts are computed again here: run one release on both",
                version,
                PROTOCOL_VERSION,
            )
        return None

    def _prompt(self, request: Request) -> Prompt | None:
        """The tokens whose KV moves. Decode runs the rest itself. None if there is none to name."""
        tokens = (request.prompt_token_ids or [])[: -self._num_left_to_decode]
        if not tokens or request.prompt_embeds is not None:
            return None
        if self._stops_early and not _can_stop_at(request, len(tokens)):
            return None
        salt, lora = request.cache_salt, request.lora_request
        if request.mm_features:  # one image's placeholder tokens are the same as another's
            salt = repr((salt, [feature.identifier for feature in request.mm_features]))
        return Prompt(tokens, salt, lora.lora_name if lora else None)

    def _to_move(self, blocks: Sequence[list[int]], num_tokens: int) -> list[list[int]]:
        return [t.to_move(own, num_tokens) for t, own in zip(self._tables, blocks, strict=True)]

    def _cache_nothing(self, request_id: str) -> None:
        if request_id in self._loading:
            self._loading[request_id][1].clear()


def _can_stop_at(request: Request, length: int) -> bool:
    """Not within an image, nor if the reply needs the logprobs of the whole prompt."""
    places = (feature.mm_position for feature in request.mm_features)
    cuts_an_image = any(place.offset + place.length > length for place in places)
    sampling = request.sampling_params
    return not (cuts_an_image or sampling is None or sampling.skip_reading_prefix_cache)
