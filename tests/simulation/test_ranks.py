"""Single scenarios with several ranks a side, or with hand-offs in both directions."""

import pytest

from tests.simulation.sharded import Engines

CALM_SEEDS = range(0, 50, 5)


@pytest.mark.parametrize("shapes", [[(1, 1), (1, 1)], [(2, 1), (1, 2)]])
def test_two_ranks_that_dial_each_other_at_once_keep_one_link(shapes):
    num_spares = 0
    for seed in CALM_SEEDS:
        engines = Engines(seed, shapes)
        for _ in range(2):
            engines.hand_off()
            engines.hand_off(is_backward=True)
            engines.settle(must_succeed=True)
            engines.check_quiet()
        num_spares += sum(end.has_transport and not end.is_open for end in engines.network.dialled)
    assert num_spares
