import math

import pytest

from kvferry.serve.launch.cores import CoreShare, cgroup_limit, divide_cores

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


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"self": "0::/pod/app", "pod/app/cpu.max": "max 100", "pod/cpu.max": "250 100"}, 2.5),
        ({"self": "0::/", "cpu.max": "400000 100000\n"}, 4),
        (
            {
                "self": "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1",
                "cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            1.5,
        ),
        ({"self": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, math.inf),
        ({}, math.inf),
    ],
    ids=["v2-parent", "v2-container", "v1-container", "v1-unlimited", "none"],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limit(tmp_path, tmp_path / "self") == expected
