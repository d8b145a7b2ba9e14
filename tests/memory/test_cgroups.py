import math

import pytest

from kvferry.memory import cgroups


def mount(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder, folder / "self"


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
    assert cgroups.cpu_limit(*mount(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "self": "0::/pod/app",
                "pod/app/memory.max": "max",
                "pod/app/memory.current": "10",
                "pod/memory.max": "1000",
                "pod/memory.current": "900",
                "pod/memory.stat": "shmem 200\nactive_file 30\ninactive_file 20\n",
            },
            150,
        ),
        (
            {
                "self": "5:memory:/",
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "400",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 7\n",
            },
            607,
        ),
        ({}, math.inf),
    ],
    ids=["v2-parent", "v1-container", "none"],
)
def test_cached_files_count_as_room_under_a_memory_limit(tmp_path, files, expected):
    assert cgroups.memory_room(*mount(tmp_path, files)) == expected
