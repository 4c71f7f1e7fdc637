"""The properties of a GPU that determine the kernels' default configurations."""

from dataclasses import dataclass
from typing import Any

_MIN_DEPENDENT_LAUNCH_VERSION = 90
# From the table of compute capabilities in the CUDA programming guide. Every other version from
# sm_80 on has 100 KiB.
_SHARED_KIB_PER_SM = {80: 164, 87: 164, 90: 228, 100: 228, 101: 228, 103: 228, 110: 228}
_MIN_SHARED_KIB_PER_SM = 100


def get_sm_version(target: Any) -> int:
    """Returns the SM version of the CUDA ``target``: 80 for sm_80, 90 for sm_90a."""
    return int(str(target.attrs["arch"]).removeprefix("sm_").rstrip("af"))


def has_dependent_launch(sm_version: int) -> bool:
    """Returns whether GPUs of ``sm_version`` have programmatic dependent launch."""
    return sm_version >= _MIN_DEPENDENT_LAUNCH_VERSION


@dataclass(frozen=True)
class Gpu:
    """A GPU's SM version, such as 80 for sm_80, and its number of SMs."""

    sm_version: int
    sm_count: int

    @classmethod
    def from_device(cls, device: Any) -> "Gpu":
        """Queries the TVM CUDA ``device``."""
        return cls(int(device.compute_version.replace(".", "")), int(device.multi_processor_count))

    @property
    def shared_bytes_per_sm(self) -> int:
        """The shared memory of one SM, which the SM version determines."""
        return 1024 * _SHARED_KIB_PER_SM.get(self.sm_version, _MIN_SHARED_KIB_PER_SM)
