"""The default number of threads under a CPU quota, on a stand-in for the kernel's files."""

import functools
import os

import pytest

from bnorm.backends import thread_limit
from bnorm.utilities import system


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": "100000"}


# Each has the process's groups, the files under their mount, and the threads on a host of 64.
MACHINES = {
    "a container": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "a part of a core": ("0::/", {"cpu.max": "5000 100000"}, 1),
    "one and a half cores": ("0::/", {"cpu.max": "75000 50000"}, 2),
    "more than the host has": ("0::/", {"cpu.max": "10000000 100000"}, 64),
    "no quota": ("0::/user.slice", {"user.slice/cpu.max": "max 100000"}, 64),
    "a quota further up": (
        "0::/pods/pod/job",
        {
            "pods/cpu.max": "3200000 100000",
            "pods/pod/cpu.max": "300000 100000",
            "pods/pod/job/cpu.max": "max 100000",
            "pods/other/cpu.max": "100000 100000",
        },
        3,
    ),
    "a space in a name": ("0::/my job", {"my job/cpu.max": "300000 100000"}, 3),
    "version 1": ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/", version_1("job", "400000"), 4),
    "version 1 in a container": ("2:cpuacct,cpu:/docker/1f3a", version_1(".", "200000"), 2),
    "version 1 without a quota": ("1:cpu:/\n0::/", version_1(".", "-1"), 64),
    "another controller's group": ("3:cpuset:/job\n1:cpu:/", version_1("job", "100000"), 64),
    "no files": ("0::/job", {}, 64),
    "an empty file": ("0::/", {"cpu.max": ""}, 64),
    "no control groups": (None, {}, 64),
}


@pytest.mark.parametrize(("groups", "files", "expected"), MACHINES.values(), ids=MACHINES)
def test_the_quota_limits_the_default(groups, files, expected, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system, "cpu_quotas", functools.partial(system.cpu_quotas, tmp_path))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for variable in ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT"):
        monkeypatch.delenv(variable, raising=False)
    assert thread_limit._default_threads() == expected
