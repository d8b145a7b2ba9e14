"""The connector's half in vLLM's scheduler process: it has the requests, but no KV.

arrive ─► count_missing … ─► allocated ─► loaded        a request that brings a ticket
arrive ─► finish ─► a ticket for the reply              a request for remote decode
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kvferry.handoff import Prompt
from kvferry.integrations.vllm.commands import Cancel, Command, Decline, Expect, Load, Offer, Skip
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


class SchedulerHalf:
    def __init__(
        self,
        issue: Callable[[Prompt], str],
        tables: Sequence[BlockTable],
        vllm: Vllm,
        *,
        sends: bool,
        loads: bool,
        draft_lookahead: int = 0,
        needs_zeros: bool = False,
    ) -> None:
        """A drafter's KV for a token depends on the `draft_lookahead` tokens after it.

        With `needs_zeros`, a new block may hold another group's bytes, which can read as NaN.
        """
        self._issue, self._tables, self._vllm = issue, tables, vllm
        self._sends, self._loads, self._needs_zeros = sends, loads, needs_zeros
        self._num_left_to_decode = max(1, draft_lookahead - 1)
        # Past that point prefill would overwrite recurrent state, free the window's first block,
        # or write a drafter's KV from tokens that are only drafts.
        self._stops_early = draft_lookahead > 1 or any(each.lifetime != "full" for each in tables)
        self._commands: list[Command] = []
        self._prefilling: dict[str, Prompt] = {}
        self._expected: dict[str, int] = {}
        """The number of tokens on offer to each request that has no blocks yet."""
        self._loading: dict[str, tuple[Request, set[int]]] = {}
        """Each with the blocks that must stay out of the prefix cache."""
        self._has_warned_of_version = False

    def arrive(self, request: Request) -> None:
        """Claim its ticket now, so that the lease is renewed however long the request queues."""
        params, request_id = request.kv_transfer_params or {}, request.request_id
        ticket = None if _LATER_CHOICE.fullmatch(request_id) else self._usable_ticket(params)
        is_wanted = self._sends and params.get("do_remote_decode")
        prompt = self._prompt(request) if is_wanted or ticket is not None else None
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
        if choice := _LATER_CHOICE.fullmatch(request.request_id):
            first = f"0_{choice[1]}"  # what it loads, the others find in the prefix cache
            return None if first in self._expected or first in self._loading else 0
        return max(self._expected.get(request.request_id, 0) - num_cached, 0)

    def allocated(self, request: Request, blocks: Sequence[list[int]], num_missing: int) -> None:
        """A ticket is good once: after a failure or a preemption, vLLM computes the prompt."""
        request_id = request.request_id
        if (end := self._expected.pop(request_id, None)) is None:
            return
        if not num_missing:
            self._commands.append(Skip(request_id, end))
            return
        start, tables = end - num_missing, list(zip(self._tables, blocks, strict=True))
        incomplete = {n for table, own in tables for n in table.behind_window(own, start, end)}
        self._loading[request_id] = request, incomplete
        to_zero = [t.partly_filled(own, start, end) for t, own in tables if self._needs_zeros]
        self._commands.append(Load(request_id, self._to_move(blocks, end), start, to_zero))

    def loaded(self, finished: Iterable[str], failed: Iterable[str]) -> None:
        """One rank's failure may be reported before all ranks have finished."""
        for request_id in failed:
            self._cache_nothing(request_id)
        for request_id in finished:
            request, incomplete = self._loading.pop(request_id, (None, None))
            if incomplete:
                self._vllm.cache_all_but(request, incomplete)

    def finish(self, request: Request, blocks: Sequence[list[int]]) -> dict[str, Any] | None:
        """Returns the reply's `kv_transfer_params`, if vLLM is to keep the blocks for decode."""
        request_id = request.request_id
        prompt = self._prefilling.pop(request_id, None)
        if self._expected.pop(request_id, None) is not None or request_id in self._loading:
            self._cache_nothing(request_id)
            self._commands.append(Cancel(request_id))
            return None
        has_answered = request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")
        if prompt is None or not has_answered:
            return None
        end, computed = len(prompt.tokens), request.num_computed_tokens
        if computed < end or (computed > end and self._stops_early):
            return None
        ticket = self._issue(prompt)
        self._commands.append(Offer(request_id, ticket, self._to_move(blocks, end), end))
        return {"do_remote_prefill": True, "ticket": ticket, "handoff_protocol": PROTOCOL_VERSION}

    def take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def _usable_ticket(self, params: dict[str, Any]) -> Any:
        """Return None for a ticket from another version, so that vLLM computes the prompt.

        Its source would refuse us, and by default vLLM fails a request whose load fails.
        """
        if not params.get("do_remote_prefill"):
            return None
        # kvferry's router uses the second name, which connectors of version 1 do not read.
        ticket = params.get("ticket", params.get("versioned_ticket"))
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
