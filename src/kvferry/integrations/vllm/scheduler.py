"""The connector's half in vLLM's scheduler process: it has the requests, but no KV.

arrive ─► count_missing … ─► allocated ─► loaded        a request that brings a ticket
finish ─► a ticket for the reply                        a request for remote decode
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kvferry.handoff import Prompt
from kvferry.integrations.vllm.commands import Cancel, Command, Decline, Expect, Load, Offer, Skip
from kvferry.transport.handshake import PROTOCOL_VERSION

if TYPE_CHECKING:
    from vllm.v1.request import Request

log = logging.getLogger(__name__)

_LATER_CHOICE = re.compile(r"[1-9]\d*_(.+)", re.DOTALL)
"""vLLM runs `n` choices as the requests `0_ID`, `1_ID` and so on, all with the one ticket."""


class SchedulerHalf:
    def __init__(self, issue: Callable[[Prompt], str], *, sends: bool, loads: bool) -> None:
        self._issue = issue
        self._sends = sends
        self._loads = loads
        self._commands: list[Command] = []
        self._expected: dict[str, int] = {}
        """The number of tokens on offer to each request that has no blocks yet."""
        self._loading: set[str] = set()
        self._has_warned_of_version = False

    def arrive(self, request: Request) -> None:
        """Claim its ticket now, so that the lease is renewed however long the request queues."""
        ticket = self._usable_ticket(request.kv_transfer_params or {})
        if ticket is None or _LATER_CHOICE.fullmatch(request.request_id):
            return
        prompt = _prompt(request)
        if request.abort_immediately or not self._loads or prompt is None:
            self._commands.append(Decline(ticket))
        else:
            self._expected[request.request_id] = len(prompt.tokens)
            self._commands.append(Expect(request.request_id, ticket, prompt))

    def count_missing(self, request: Request, num_cached: int) -> int | None:
        """The tokens to load. None asks vLLM to ask again later."""
        if choice := _LATER_CHOICE.fullmatch(request.request_id):
            first = f"0_{choice[1]}"  # what it loads, the others find in the prefix cache
            return None if first in self._expected or first in self._loading else 0
        return max(self._expected.get(request.request_id, 0) - num_cached, 0)

    def allocated(self, request_id: str, blocks: list[int], num_missing: int) -> None:
        """A ticket is good once: after a failure or a preemption, vLLM computes the prompt."""
        if (num_tokens := self._expected.pop(request_id, None)) is None:
            return
        if num_missing:
            self._loading.add(request_id)
            self._commands.append(Load(request_id, blocks, start=num_tokens - num_missing))
        else:
            self._commands.append(Skip(request_id, num_tokens))

    def loaded(self, request_ids: Iterable[str]) -> None:
        self._loading.difference_update(request_ids)

    def finish(self, request: Request, blocks: list[int]) -> dict[str, Any] | None:
        """Returns the reply's `kv_transfer_params`, if vLLM is to keep the blocks for decode."""
        request_id = request.request_id
        if self._expected.pop(request_id, None) is not None or request_id in self._loading:
            self._commands.append(Cancel(request_id))
            return None
        is_wanted = self._sends and (request.kv_transfer_params or {}).get("do_remote_decode")
        has_answered = request.status.name in ("FINISHED_LENGTH_CAPPED", "FINISHED_STOPPED")
        prompt = _prompt(request) if is_wanted and has_answered else None
        if prompt is None or request.num_computed_tokens < len(prompt.tokens):
            return None
        ticket = self._issue(prompt)
        self._commands.append(Offer(request_id, ticket, blocks, len(prompt.tokens)))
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


def _prompt(request: Request) -> Prompt | None:
    """All its tokens but the last, which decode runs itself. None if there is no KV to name."""
    tokens = (request.prompt_token_ids or [])[:-1]
    if not tokens or request.prompt_embeds is not None:
        return None
    salt = request.cache_salt
    if request.mm_features:  # one image's placeholder tokens are the same as another's
        salt = repr((salt, [feature.identifier for feature in request.mm_features]))
    return Prompt(tokens, salt, request.lora_request.lora_name if request.lora_request else None)
