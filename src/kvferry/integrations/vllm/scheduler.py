"""The scheduler connector: it sees vLLM's requests and block ids, but never touches KV.

It turns the calls of vLLM's scheduler into commands for the ranks.

    vLLM's hook                  A decode request       A prefill request
    on_new_request               Expect                 its prompt is noted
    get_num_new_matched_tokens   the tokens to load
    update_state_after_alloc     Load, or Skip          Offer, if it has a label
    update_connector_output      the load has ended
    request_finished             Cancel, if unloaded    Offer if not yet sent, and Publish

A request without a ticket is looked up in the store instead, and gets a `StoreLoad` on a hit.

Most proxies call prefill first, and pass the ticket in its reply on to decode. A proxy can also
call both servers at once. It then sends both a random `label`, from which each derives the ticket.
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
    Load,
    Offer,
    Publish,
    Skip,
    StoreLoad,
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
"""vLLM runs `n` choices as the requests `0_ID`, `1_ID` and so on, which all carry the same ticket.
Only the first may claim it, and this matches the others."""


class VllmScheduler(Protocol):
    """The changes that the scheduler connector makes to vLLM's requests and KV cache manager."""

    def truncate_prompt(self, request: Request, length: int) -> None:
        """Make a new request run only its first `length` tokens."""

    def cache_blocks_except(self, request: Request, blocks: set[int]) -> None:
        """Put the blocks that a request has loaded into the prefix cache, except for `blocks`."""

    def restart_request(self, request: Request, num_valid: int) -> None:
        """Free a loading request's blocks, but keep `num_valid` tokens in the prefix cache."""


class SchedulerConnector:
    """Tracks each request's hand-off or load, and queues the commands for the next step."""

    def __init__(
        self,
        key: bytes,
        source: str,
        tables: Sequence[BlockTable],
        vllm: VllmScheduler,
        *,
        sends: bool,
        loads: bool,
        draft_lookahead: int = 0,
        needs_zeros: bool = False,
        media_id: str | None = "",
        lookups: Lookups | None = None,
        saves: Saves | None = None,
    ) -> None:
        """`source` is a ticket for an empty prompt, which names this engine's model and ranks.

        `sends` and `loads` say whether the `kv_role` includes producer and consumer.
        A drafter's KV for a token depends on the `draft_lookahead` tokens after that token.
        `needs_zeros` says that a new block may have another KV cache group's bytes in it, which can
        read as NaN. `media_id` is the result of `identify_media`. `lookups` and `saves` are given
        if the server uses a store.
        """
        self._key, self._source, self._tables, self._vllm = key, source, tables, vllm
        self._sends, self._loads, self._needs_zeros = sends, loads, needs_zeros
        self._lookups, self._saves, self._media_id = lookups, saves, media_id
        self._num_left_to_decode = max(1, draft_lookahead - 1)
        """How many of the prompt's last tokens decode computes itself."""
        self._stops_early = draft_lookahead > 1 or any(each.lifetime != "full" for each in tables)
        """Whether prefill must not run those last tokens. Running them would overwrite recurrent
        state, free a window's first block, or write a drafter's KV from mere draft tokens."""
        self._commands: list[Command] = []
        self._prefilling: dict[str, Prompt] = {}
        """For each request that asked for remote decode, the prompt whose KV it will hand off."""
        self._tickets: dict[str, str] = {}
        """For each of those requests whose `Offer` has been sent, the ticket."""
        self._expected: dict[str, int] = {}
        """For each request that has a ticket but no blocks yet, how many tokens the ticket has."""
        self._loading: dict[str, tuple[Request, set[int]]] = {}
        """Each request that is loading, with its blocks that must stay out of the prefix cache."""
        self._store_loads: dict[str, float] = {}
        """For each load from the store, the fewest valid tokens of any rank that fell short.
        That is infinity while no rank has."""
        self._running_lacks_blocks = False
        self._waiting_lacks_blocks = False
        self._has_warned_of_version = False

    def on_new_request(self, request: Request) -> None:
        """Note a prefill request's prompt, and claim a decode request's ticket.

        Claiming on arrival keeps the lease renewed however long the request queues.
        """
        params, request_id = request.kv_transfer_params or {}, request.request_id
        has_ticket = params.get("do_remote_prefill") and not _LATER_CHOICE.fullmatch(request_id)
        is_prefill = self._sends and params.get("do_remote_decode")
        prompt = self._handoff_prompt(request) if is_prefill or has_ticket else None
        ticket = self._usable_ticket(params, prompt) if has_ticket else None
        if is_prefill and prompt is not None:
            self._prefilling[request_id] = prompt
            if self._stops_early:
                self._vllm.truncate_prompt(request, len(prompt.tokens))
                prompt = None  # if it has a ticket too, a load would leave it no token to run
        if ticket is None:
            return
        if request.abort_immediately or not self._loads or prompt is None:
            self._commands.append(Decline(ticket))
        else:
            self._expected[request_id] = len(prompt.tokens)
            self._commands.append(Expect(request_id, ticket, prompt))

    def count_external_tokens(self, request: Request, num_cached: int) -> int | None:
        """Return how many tokens can be loaded beyond `num_cached`, or None for "ask again"."""
        request_id, lookups = request.request_id, self._lookups
        if choice := _LATER_CHOICE.fullmatch(request_id):
            # A later choice waits for the first one's load, and then finds it in the prefix cache.
            first = f"0_{choice[1]}"
            if first in self._expected or first in self._loading or first in (lookups or ()):
                return None
        if lookups is None or request_id in self._expected:
            num_external: int | None = max(self._expected.get(request_id, 0) - num_cached, 0)
        else:
            num_external = lookups.count_external_tokens(request, num_cached)
        # vLLM has no hook for a failed allocation. So assume one, until `update_state_after_alloc`.
        self._waiting_lacks_blocks = num_external is not None
        return num_external

    def is_loading_from_store(self, request_id: str) -> bool:
        return request_id in self._store_loads

    def has_pending_saves(self) -> bool:
        return self._saves is not None and self._saves.has_pending()

    def ask_for_blocks(self) -> bool:
        """Note that a running request lacks blocks. Return whether saves will soon free some."""
        self._running_lacks_blocks = True
        return self.has_pending_saves()

    def update_state_after_alloc(
        self, request: Request, blocks: Sequence[list[int]], num_external: int
    ) -> None:
        """Start the request's load, if it has one.

        A ticket is used only once. After a failed load or a preemption, the request is treated as
        one without a ticket.
        """
        request_id = request.request_id
        label = (request.kv_transfer_params or {}).get("label")
        if request_id in self._prefilling and isinstance(label, str):
            # Decode may have claimed the ticket already. A claim with no offer would time out
            # during a long prefill.
            self._offer(request_id, label)
        self._waiting_lacks_blocks = False
        if self._saves is not None:
            self._saves.admit(request, is_loading=bool(num_external))
        lookup = self._lookups.take(request_id) if self._lookups else None
        if (end := self._expected.pop(request_id, None)) is not None:
            if num_external:
                load = self._begin_load(request, blocks, end - num_external, end)
                self._commands.append(Load(request_id, *load))
            else:
                self._commands.append(Skip(request_id, end))
        elif lookup and num_external:
            end = lookup.start + num_external
            load = self._begin_load(request, blocks, lookup.start, end)
            self._store_loads[request_id] = math.inf
            self._commands.append(StoreLoad(request_id, lookup.prompt, lookup.hit_at(end), *load))

    def on_store_report(self, report: StoreReport) -> None:
        """Call this before `on_loads_finished`, since a load may be in both in the same step."""
        for request_id, num_valid in report.fell_short:
            if request_id in self._store_loads:
                self._store_loads[request_id] = min(self._store_loads[request_id], num_valid)
        if self._saves is not None:
            self._saves.on_saves_ended(report.saved)

    def on_loads_finished(self, finished: Iterable[str], failed: Iterable[str]) -> None:
        """Handle `finished_recving` and `failed_recving`.

        One rank's failure may be reported in an earlier step than that in which all have finished.
        """
        for request_id in failed:
            self._skip_caching(request_id)
        for request_id in finished:
            request, incomplete = self._loading.pop(request_id, (None, None))
            num_valid = self._store_loads.pop(request_id, math.inf)
            if self._lookups and num_valid < math.inf:
                # The store must never fail a request, so this is not reported as a failed load,
                # which `kv_load_failure_policy` would decide on.
                unit = math.lcm(*(table.block_size for table in self._tables))
                self._vllm.restart_request(request, int(num_valid) // unit * unit)
                self._lookups.give_up(request_id)
            elif incomplete:
                self._vllm.cache_blocks_except(request, incomplete)

    def request_finished(
        self, request: Request, blocks: Sequence[list[int]]
    ) -> dict[str, Any] | None:
        """Return the reply's `kv_transfer_params` if vLLM must keep the blocks for decode."""
        request_id, params = request.request_id, None
        self._store_loads.pop(request_id, None)
        if self._lookups:
            self._lookups.request_finished(request_id)
        if self._saves is not None:
            self._saves.request_finished(request, blocks)
        if self._expected.pop(request_id, None) is not None or request_id in self._loading:
            self._skip_caching(request_id)
            self._commands.append(Cancel(request_id))
        elif end := self._num_to_send(request):
            ticket = self._offer(request_id, secrets.token_hex(16))
            self._commands.append(Publish(request_id, self._blocks_to_move(blocks, end), end))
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
        """Return the commands of this step, in which each request runs `num_scheduled` tokens."""
        commands, self._commands = self._commands, []
        if self._lookups:
            self._lookups.end_step()
        if self._saves is not None:
            lacks_blocks = self._running_lacks_blocks or self._waiting_lacks_blocks
            commands += self._saves.step(num_scheduled or {}, snapshots or {}, lacks_blocks)
        self._running_lacks_blocks = self._waiting_lacks_blocks = False
        return commands

    def _begin_load(
        self, request: Request, blocks: Sequence[list[int]], start: int, end: int
    ) -> tuple[list[list[int]], int, list[list[int]]]:
        """Mark the request as loading, and return its command's `blocks`, `start` and `to_zero`."""
        tables = list(zip(self._tables, blocks, strict=True))
        incomplete = {n for table, own in tables for n in table.behind_window(own, start, end)}
        self._loading[request.request_id] = request, incomplete
        to_zero = [t.partly_filled(own, start, end) for t, own in tables if self._needs_zeros]
        return self._blocks_to_move(blocks, end), start, to_zero

    def _offer(self, request_id: str, label: str) -> str:
        """Return the request's ticket. The first call derives it from `label`, and offers it."""
        if request_id not in self._tickets:
            prompt = self._prefilling[request_id]
            self._tickets[request_id] = labelled_ticket(self._key, self._source, label, prompt)
            self._commands.append(Offer(request_id, self._tickets[request_id]))
        return self._tickets[request_id]

    def _num_to_send(self, request: Request) -> int:
        """Return how many tokens a finished request hands off, or 0 if it has no hand-off."""
        prompt = self._prefilling.get(request.request_id)
        has_answered = request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")
        if prompt is None or not has_answered:
            return 0
        end, computed = len(prompt.tokens), request.num_computed_tokens
        return 0 if computed < end or (computed > end and self._stops_early) else end

    def _usable_ticket(self, params: dict[str, Any], prompt: Prompt | None) -> Any:
        """Return the ticket in `params`, or the one that its label gives, or None.

        A ticket from another version of the protocol counts as none, so that vLLM computes the
        prompt. Loading it would fail, and by default vLLM fails a request whose load fails.
        """
        # kvferry's router renames the field, to hide it from connectors of protocol version 1.
        ticket = params.get("ticket", params.get("versioned_ticket"))
        if ticket is None and "source" in params and isinstance(params.get("label"), str):
            source, label = params["source"], params["label"]
            ticket = labelled_ticket(self._key, source, label, prompt or Prompt(()))
        version = params.get("handoff_protocol")
        if ticket is None or version in (None, PROTOCOL_VERSION):
            return ticket
        if not self._has_warned_of_version:
            self._has_warned_of_version = True
            log.warning(
                "a prefill server speaks version %.20r of the hand-off protocol and this one "
                "speaks %d, so its prompts are computed again here: run the same release of "
                "kvferry on both",
                version,
                PROTOCOL_VERSION,
            )
        return None

    def _handoff_prompt(self, request: Request) -> Prompt | None:
        """Return the part of the prompt whose KV is handed off, or None if there can be none."""
        tokens = (request.prompt_token_ids or [])[: -self._num_left_to_decode]
        if not tokens or request.prompt_embeds is not None:
            return None
        if request.mm_features and self._media_id is None:
            return None  # Each server counts images for itself, so a ticket could not name them.
        if self._stops_early and not _can_truncate(request, len(tokens)):
            return None
        salt, lora = request.cache_salt, request.lora_request
        if request.mm_features:  # different images have the same placeholder tokens
            hashes = [feature.identifier for feature in request.mm_features]
            salt = repr((salt, self._media_id, hashes))
        return Prompt(tokens, salt, lora.lora_name if lora else None)

    def _blocks_to_move(self, blocks: Sequence[list[int]], num_tokens: int) -> list[list[int]]:
        return [t.to_move(own, num_tokens) for t, own in zip(self._tables, blocks, strict=True)]

    def _skip_caching(self, request_id: str) -> None:
        """Keep `on_loads_finished` from caching the blocks of a failed or aborted load."""
        if request_id in self._loading:
            self._loading[request_id][1].clear()


def _can_truncate(request: Request, length: int) -> bool:
    """A prompt cannot be cut within an image, nor if the reply needs all of its logprobs."""
    places = (feature.mm_position for feature in request.mm_features)
    cuts_an_image = any(place.offset + place.length > length for place in places)
    sampling = request.sampling_params
    return not (cuts_an_image or sampling is None or sampling.skip_reading_prefix_cache)
