from types import SimpleNamespace

import pytest

from omniquant.utils import resources

CPU, MIB = SimpleNamespace(type="cpu"), 2**20


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "get_resident_bytes", lambda: MIB)

    def write_files(membership, contents_by_path):
        for path, content in (contents_by_path | {"membership": membership}).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 9 * MIB}),
        ("0::/job_7/step_0", {"job_7/memory.max": 9 * MIB, "job_7/step_0/memory.max": "max"}),
        ("4:memory:/docker/1f\n3:cpu,cpuacct:/", {"memory/memory.limit_in_bytes": 9 * MIB}),
        (
            "4:memory:/job_7\n0::/job_8",
            {"memory/job_7/memory.limit_in_bytes": 9 * MIB, "job_7/memory.max": 2 * MIB},
        ),
    ],
    ids=["container", "job", "v1-container", "v1-job"],
)
def test_free_bytes_respects_the_cgroup_limit(write_cgroups, membership, files):
    write_cgroups(membership, files)
    assert resources.get_free_bytes(CPU) == 8 * MIB


def test_usable_cores_respects_a_nested_quota(write_cgroups, monkeypatch):
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert resources.count_usable_cores() == 8
    write_cgroups("0::/job_7", {"cpu.max": "max 100000", "job_7/cpu.max": "250000 100000"})
    assert resources.count_usable_cores() == 3
