"""The memory and the CPU cores that are available to this process."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def get_resident_bytes() -> int:
    """Returns the resident set size of this process."""
    return int(psutil.Process().memory_info().rss)


def get_free_bytes(device: Any) -> int:
    """Returns the free memory of ``device``, which is a ``torch.device`` or a TVM device.

    For any device but a CUDA GPU, this is the available RAM within a container's or a job's limit.
    """
    if device.type != "cuda":
        return _get_free_host_bytes()
    if hasattr(device, "available_global_memory"):  # A TVM device, whose users may lack torch.
        return int(device.available_global_memory)
    import torch

    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _get_free_host_bytes() -> int:
    limits = (
        *_read_cgroup_files("memory.max"),
        *_read_cgroup_files("memory.limit_in_bytes", "memory"),
    )
    free_in_cgroup = [int(limit) - get_resident_bytes() for limit in limits if limit.isdigit()]
    return min([int(psutil.virtual_memory().available), *free_in_cgroup])


def _read_cgroup_files(file_name: str, v1_controller: str = "") -> Iterator[str]:
    """Yields the contents of ``file_name`` in this process's cgroup and in each of its ancestors.

    A container's limit is at the root, but Slurm and systemd set theirs on a nested cgroup.
    ``v1_controller`` selects a hierarchy of cgroup v1, and is empty for cgroup v2.
    """
    if not _CGROUP_MEMBERSHIP_FILE.is_file():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if v1_controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                if os.access(file := _CGROUP_ROOT / v1_controller / directory / file_name, os.R_OK):
                    yield file.read_text().strip()


def reuse_freed_memory() -> None:
    """Makes glibc retain freed memory in this process. Call it before allocating any tensor.

    Otherwise each training step page-faults on its tensors again, which takes an eighth of its
    time on a CPU.
    """
    # A large model's tensors exceed glibc's mmap threshold. Huge pages reduce their page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The maximum that glibc accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def count_usable_cores() -> int:
    """Returns the number of physical cores, limited by CPU affinity and by cgroup quotas."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for quota, period in map(str.split, _read_cgroup_files("cpu.max")):
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def configure_tvm_threads() -> None:
    """Sets the defaults of TVM's thread pool to one unpinned thread for each usable core.

    TVM's own default is half of the host's logical cores, with threads pinned regardless of the
    process's affinity. The call has no effect once the pool has started, and variables that the
    user has set take precedence.
    """
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("TVM_NUM_THREADS", str(count_usable_cores()))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
