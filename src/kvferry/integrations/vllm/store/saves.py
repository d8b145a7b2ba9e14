"""Decides when a request's KV is saved to the store, for the scheduler connector.

The KV of full attention is saved once, when the request finishes. A sliding window or a recurrent
state is valid only at one position, and vLLM discards it as the request goes on. So a model that
has either is saved twice: near the end of the prompt, and at the end of the answer.

A save takes its own references to the blocks that it reads. vLLM therefore frees, preempts or hands
off the request as it would without a store, and reuses a block only once every rank has read it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from kvferry.integrations.vllm.commands import CancelSave, Command, StoreSave
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.integrations.vllm.tables import NULL_BLOCK, BlockTable
from kvferry.store.names import FOLDER_TOKENS
from kvferry.store.saving import GRACE_S

if TYPE_CHECKING:
    from vllm.v1.request import Request

Snapshots: TypeAlias = Sequence[tuple[int, int, int]]
"""The recurrent states that vLLM keeps for its prefix cache, each as (KV cache group, block id,
number of tokens)."""


class BlockPool(Protocol):
    """The part of vLLM's KV cache manager that saves need."""

    def blocks_of(self, request: Request) -> Sequence[list[int]]: ...

    def hold(self, blocks: list[int]) -> Callable[[], None]:
        """Take a reference to each block, and return a function that releases them."""


@dataclass
class _PendingSave:
    release: Callable[[], None]
    started_s: float
    num_ranks_left: int
    is_cancelled: bool = False


class Saves:
    """Issues the `StoreSave` commands, and holds each save's blocks until all ranks report it."""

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
        self._state_groups = [n for n, table in enumerate(tables) if table.lifetime == "state"]
        self._is_position_bound = any(each.lifetime != "full" for each in tables)
        """Whether the model has a window or state, so that its KV is valid at one position only."""
        self._admitted: list[Request] = []
        """The requests that start to run in the step that is being scheduled."""
        self._started_at: dict[str, int] = {}
        """For each request that has run, how many tokens it had when it started. A window cannot be
        saved at an earlier position, since its blocks may lack the tokens for that."""
        self._prefilling: dict[str, Request] = {}
        """The requests that may still need a save near the end of their prompts."""
        self._ids = itertools.count()
        self._pending: dict[int, _PendingSave] = {}
        self._commands: list[Command] = []

    def has_pending(self) -> bool:
        return bool(self._pending)

    def admit(self, request: Request, *, is_loading: bool) -> None:
        """Note that vLLM has given a waiting request its blocks.

        A request that is loading must not be saved, because vLLM already counts the tokens to load
        as computed. vLLM admits it a second time when the load has ended.
        """
        self._started_at.pop(request.request_id, None)
        if not is_loading:
            self._admitted.append(request)

    def step(
        self,
        num_scheduled: Mapping[str, int],
        snapshots: Mapping[str, Snapshots],
        lacks_blocks: bool,
    ) -> list[Command]:
        """Return this step's commands.

        `lacks_blocks` says that a request could not get its blocks, which cancels the saves that
        are older than `GRACE_S`. A save of KV that this step computes holds its blocks from now on,
        but its command goes out with the next step.
        """
        commands, self._commands = self._commands, []
        for save_id, save in self._pending.items() if lacks_blocks else ():
            if not save.is_cancelled and self._clock() - save.started_s >= GRACE_S:
                save.is_cancelled = True
                commands.append(CancelSave(save_id))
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

    def request_finished(self, request: Request, blocks: Sequence[list[int]]) -> None:
        """Save the prompt with its answer, for the conversation's next turn."""
        has_run = request.request_id in self._started_at
        if has_run and request.status.name != "FINISHED_ERROR" and not request.num_nans_in_logits:
            self._save(request, self._final_positions(request), blocks)
        self._started_at.pop(request.request_id, None)
        self._prefilling.pop(request.request_id, None)

    def on_saves_ended(self, save_ids: Iterable[int]) -> None:
        """Release a save's blocks once every rank has reported its id."""
        for save_id in save_ids:
            self._pending[save_id].num_ranks_left -= 1
            if not self._pending[save_id].num_ranks_left:
                self._pending.pop(save_id).release()

    def _final_positions(self, request: Request) -> list[int]:
        """Return the numbers of tokens, in rising order, at which a finished request is saved."""
        computed, lookahead = request.num_computed_tokens, self._prompts.lookahead
        if self._state_groups:
            # Under asynchronous scheduling one more step may be under way, and cannot be undone.
            # It runs the last token that was sampled, and the save starts after it.
            return [computed] if computed <= request.num_tokens else []
        # Leave out the tokens of a step that is under way, which may be drafts. A drafter that
        # looks several tokens ahead also rewrites the KV of its last few tokens in the next step.
        end: int = min(computed - request.num_in_flight_tokens, request.num_tokens - 1)
        end -= max(lookahead - 1, 0)
        if self._is_position_bound:
            return [end]
        return sorted({min(request.num_prompt_tokens - lookahead, end), end})

    def _save_prompt(self, request: Request, reached: range, snapshots: Snapshots) -> None:
        """Save near the prompt's end, for a later prompt that does not repeat the answer.

        `reached` has the positions that this step passes through. The save cannot wait for the
        request to finish, because its window and its state will have moved on by then.
        """
        length = request.num_prompt_tokens
        if not self._state_groups:
            if (end := length - max(self._prompts.lookahead, 1)) in reached:
                self._save(request, [end], self._pool.blocks_of(request))
                del self._prefilling[request.request_id]
            return
        earliest = length - self._tables[self._state_groups[0]].block_size
        for end in {position for _, _, position in snapshots if earliest <= position <= length}:
            states = {group: block for group, block, position in snapshots if position == end}
            if end in reached and len(states) == len(self._state_groups):
                blocks = list(self._pool.blocks_of(request))
                for index, block in states.items():  # `to_save` picks the list's last entry
                    blocks[index] = [block] * -(-end // self._tables[index].block_size)
                self._save(request, [end], blocks)

    def _save(self, request: Request, ends: list[int], blocks: Sequence[list[int]]) -> None:
        earliest = self._started_at[request.request_id] if self._is_position_bound else 0
        ends = [end for end in ends if end >= max(earliest, FOLDER_TOKENS)]
        if not ends or (prompt := self._prompts.of(request, ends[-1])) is None:
            return
        if (length := len(prompt.tokens)) < ends[-1]:  # only the prompt's start could be named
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
        self._pending[save_id] = _PendingSave(release, self._clock(), self._num_ranks)
        self._commands.append(StoreSave(save_id, prompt, ends, lists))
