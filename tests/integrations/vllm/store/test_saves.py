"""Recurrent state is saved only at the position that its block holds."""

import pytest

from kvferry.integrations.vllm.store.adapters import Adapters
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.integrations.vllm.store.saves import Saves
from kvferry.integrations.vllm.tables import BlockTable
from tests.integrations.vllm.engines import request

BLOCKS = [[1, 2, 3], [0, 0, 4], [0, 0, 5]]


class Pool:
    def __init__(self):
        self.held = []

    def blocks_of(self, _):
        return BLOCKS

    def hold(self, blocks):
        self.held += blocks
        return self.held.clear


@pytest.fixture
def running():
    tables = [BlockTable(lifetime, 32, None, {}) for lifetime in ("full", "state", "state")]
    saves = Saves(tables, Prompts(Adapters(1)), pool := Pool(), num_ranks=2)
    saves.admit(arrived := request("r", 80, num_prompt_tokens=70), is_loading=False)
    arrived.num_computed_tokens = 0
    return saves, pool, arrived


@pytest.mark.parametrize(("computed", "ends"), [(79, [[79]]), (80, [[80]]), (81, [])])
def test_the_last_state_counts_the_steps_that_are_under_way(running, computed, ends):
    saves, _, arrived = running
    saves.step({"r": 70}, {}, lacks_blocks=False)
    arrived.num_computed_tokens, arrived.num_in_flight_tokens = computed, computed - 79
    saves.request_finished(arrived, BLOCKS)
    commands = saves.step({}, {}, lacks_blocks=False)
    assert [save.ends for save in commands] == ends
    assert all(save.blocks == [[1, 2, 3], [4], [5]] for save in commands)


def test_a_snapshot_is_held_at_once_and_saved_after_the_step_that_makes_it(running):
    saves, pool, _ = running
    snapshots = [(1, 8, 32), (2, 9, 32), (1, 6, 64), (2, 7, 64)]
    assert not saves.step({"r": 64}, {"r": snapshots}, lacks_blocks=False)
    assert pool.held == [1, 2, 6, 7]
    (save,) = saves.step({}, {}, lacks_blocks=False)
    assert (save.ends, save.blocks) == ([64], [[1, 2], [6], [7]])
    saves.on_saves_ended([save.save_id])
    assert pool.held
    saves.on_saves_ended([save.save_id])
    assert not pool.held


@pytest.mark.parametrize(
    ("num_scheduled", "snapshots"), [(64, [(1, 6, 64)]), (32, [(1, 6, 64), (2, 7, 64)])]
)
def test_a_snapshot_that_lacks_a_table_or_lies_ahead_is_left(running, num_scheduled, snapshots):
    saves, pool, _ = running
    saves.step({"r": num_scheduled}, {"r": snapshots}, lacks_blocks=False)
    assert not pool.held
