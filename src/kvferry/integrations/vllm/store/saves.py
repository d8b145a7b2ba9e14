"""Decides, in vLLM's scheduler process, at which positions a request's KV is saved.

A save takes references of its own to the blocks that it reads. So vLLM frees, preempts or hands off
the request as it would without a store, and a block is reused once every rank has let go of it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from kvferry.integrations.vllm.commands import Abandon, Command, Save
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.integrations.vllm.tables import NULL_BLOCK, BlockTable
from kvferry.store.names import FOLDER_TOKENS
from kvferry.store.saving import GRACE_S

if TYPE_CHECKING:
    from vllm.v1.request import Request

Snapshots: TypeAlias = Sequence[tuple[int, int, int]]
"""Recurrent states that vLLM keeps for its prefix cache, each as (table, block, position)."""


class BlockPool(Protocol):
    """What saves ask of vLLM."""

    def blocks_of(self, request: Request) -> Sequence[list[int]]: ...

    def hold(self, blocks: list[int]) -> Callable[[], None]:
        """Keep these blocks from being reused until the result is called."""


@dataclass
class _Open:
    release: Callable[[], None]
    started_s: float
    num_ranks_left: int
    is_abandoned: bool = False


class Saves:
    def __init__(
        self,
        tables: Sequence[BlockTable],
        prompts: Prompts,
        pool: BlockPool,
        num_ranks: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._tables, self._prompts, self._pool = tables, prompts, pool
        self._num_ranks, self._clock = num_ranks, clock
        self._states = [index for index, each in enumerate(tables) if each.lifetime == "state"]
        self._is_position_bound = any(each.lifetime != "full" for each in tables)
        self._admitted: list[Request] = []
        self._started_at: dict[str, int] = {}
        """For each request that has run, the tokens that it had by then. A window's blocks may
        lack the rows that an earlier position needs."""
        self._prefilling: dict[str, Request] = {}
        self._ids = itertools.count()
        self._open: dict[int, _Open] = {}
        self._commands: list[Command] = []

    def __len__(self) -> int:
        return len(self._open)

    def admit(self, request: Request, *, is_loading: bool) -> None:
        """While a request loads, vLLM counts tokens as computed that its blocks do not yet hold."""
        self._started_at.pop(request.request_id, None)
        if not is_loading:
            self._admitted.append(request)

    def step(
        self, num_scheduled: Mapping[str, int], snapshots: Mapping[str, Snapshots], is_short: bool
    ) -> list[Command]:
        """Return this step's commands. `is_short` says that a request could not get its blocks.

        A save of what this step computes takes its blocks now, and starts with the next step.
        """
        commands, self._commands = self._commands, []
        for save_id, save in self._open.items() if is_short else ():
            if not save.is_abandoned and self._clock() - save.started_s >= GRACE_S:
                save.is_abandoned = True
                commands.append(Abandon(save_id))
        while self._admitted:
            request = self._admitted.pop()
            self._started_at[request.request_id] = request.num_computed_tokens
            if self._is_position_bound:
                self._prefilling[request.request_id] = request
        for request_id in [each for each in self._prefilling if each in num_scheduled]:
            request = self._prefilling[request_id]
            first = request.num_computed_tokens
            reached = range(first, first + num_scheduled[request_id] + 1)
            self._save_prompt(request, reached, snapshots.get(request_id, ()))
            if first >= request.num_prompt_tokens:
                self._prefilling.pop(request_id, None)
        return commands

    def finish(self, request: Request, blocks: Sequence[list[int]]) -> None:
        """Save the prompt with its answer, for the conversation's next turn."""
        has_run = request.request_id in self._started_at
        if has_run and request.status.name != "FINISHED_ERROR" and not request.num_nans_in_logits:
            self._save(request, self._final_positions(request), blocks)
        self._started_at.pop(request.request_id, None)
        self._prefilling.pop(request.request_id, None)

    def ended(self, save_ids: Iterable[int]) -> None:
        """Each id is one rank's word that it no longer reads that save's blocks."""
        for save_id in save_ids:
            self._open[save_id].num_ranks_left -= 1
            if not self._open[save_id].num_ranks_left:
                self._open.pop(save_id).release()

    def _final_positions(self, request: Request) -> list[int]:
        computed, lookahead = request.num_computed_tokens, self._prompts.lookahead
        if self._states:
            # Under asynchronous scheduling one more step may be under way, and cannot be undone.
            # It runs the last token that was sampled, and the save starts after it.
            return [computed] if computed <= request.num_tokens else []
        # The rows of a step that is under way may be those of drafts. A drafter that looks
        # several tokens ahead rewrites its last few rows in the next step.
        end: int = min(computed - request.num_in_flight_tokens, request.num_tokens - 1)
        end -= max(lookahead - 1, 0)
        if self._is_position_bound:
            return [end]
        return sorted({min(request.num_prompt_tokens - lookahead, end), end})

    def _save_prompt(self, request: Request, reached: range, snapshots: Snapshots) -> None:
        """Save near the prompt's end, for a later prompt that does not repeat the answer.

        By the time that the request ends, its window and its state will have moved on.
        """
        length = request.num_prompt_tokens
        if not self._states:
            if (end := length - max(self._prompts.lookahead, 1)) in reached:
                self._save(request, [end], self._pool.blocks_of(request))
                del self._prefilling[request.request_id]
            return
        earliest = length - self._tables[self._states[0]].block_size
        for end in {position for _, _, position in snapshots if earliest <= position <= length}:
            states = {table: block for table, block, position in snapshots if position == end}
            if end in reached and len(states) == len(self._states):
                blocks = list(self._pool.blocks_of(request))
                for index, block in states.items():
                    blocks[index] = [block] * -(-end // self._tables[index].block_size)
                self._save(request, [end], blocks)

    def _save(self, request: Request, ends: list[int], blocks: Sequence[list[int]]) -> None:
        least = self._started_at[request.request_id] if self._is_position_bound else 0
        ends = [end for end in ends if end >= max(least, FOLDER_TOKENS)]
        if not ends or (prompt := self._prompts.of(request, ends[-1])) is None:
            return
        if (length := len(prompt.tokens)) < ends[-1]:
            if self._is_position_bound or length < FOLDER_TOKENS:
                return
            ends = [length]
        lists = []
        for table, own in zip(self._tables, blocks, strict=True):
            if (needed := table.to_save(own, ends[-1])) is None:
                return
            lists.append(needed)
        release = self._pool.hold([n for each in lists for n in each if n != NULL_BLOCK])
        save_id = next(self._ids)
        self._open[save_id] = _Open(release, self._clock(), self._num_ranks)
        self._commands.append(Save(save_id, prompt, ends, lists))
