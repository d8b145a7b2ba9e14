import math

import pytest

from kvferry.serve.launch.cores import CoreShare, divide_cores

FOUR_CORES = [(0, 4), (1, 5), (2, 6), (3, 7)]
ALL = (0, 4, 1, 5, 2, 6, 3, 7)


def test_workers_get_whole_cores_of_their_own_and_a_thread_for_each():
    assert divide_cores(FOUR_CORES, math.inf, 3) == [
        CoreShare((0, 4), 1),
        CoreShare((1, 5), 1),
        CoreShare((2, 6, 3, 7), 2),
    ]


@pytest.mark.parametrize(("limit", "num_workers"), [(2.5, 2), (0.5, 1), (math.inf, 6)])
def test_a_quota_or_a_crowd_bounds_the_threads_and_pins_nobody(limit, num_workers):
    assert divide_cores(FOUR_CORES, limit, num_workers) == [CoreShare(ALL, 1)] * num_workers
