import itertools

from kvferry.memory import LayerGroup, PageLayout
from kvferry.memory.grid import TokenRuns, make_grids

GROUP = LayerGroup(layers=(0,), num_heads=1, head_dim=1, dtype="float32")


def test_runs_are_cut_at_every_page_edge_of_either_side_and_nowhere_else():
    grids = {size: make_grids([PageLayout.packed(GROUP, size, 0)])[0] for size in (1, 3, 4, 7, 8)}
    for ours, theirs in itertools.product(grids, grids):
        for start, end in itertools.combinations(range(30), 2):
            runs = TokenRuns.of([range(start, end)], grids[ours], grids[theirs])
            inner = [at for at in range(start + 1, end) if not (at % ours and at % theirs)]
            assert runs.first_tokens.tolist() == [start, *inner]
            assert (runs.first_tokens + runs.num_tokens).tolist() == [*inner, end]
