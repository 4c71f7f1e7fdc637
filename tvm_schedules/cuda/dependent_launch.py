"""Programmatic dependent launch, which lets a kernel start while earlier ones still run.

::

    kernel 0   | load weights | wait | compute        |
    kernel 1     | load weights | wait ...............| compute        |
    kernel 2                                          | load weights | wait | compute |

Before its wait, a kernel may run beside *any* earlier kernel. It may then read only data that no
kernel of the same step writes, and must write no global memory, because planned buffers are reused.

nvcc takes a read-only ``__restrict__`` argument for constant, and may move its loads before the
wait. Results of earlier kernels must therefore be read with the volatile loads of ``ptx``, unless
the load depends on a loop or a barrier that follows the wait.
"""

from dataclasses import dataclass

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.gpu import get_sm_version, has_dependent_launch
from tvm_schedules.versions import PrimFunc, Target, request_dependent_launch


@dataclass(frozen=True)
class DependentLaunch:
    """Emits the instructions and the launch attribute, or nothing if ``is_enabled`` is false."""

    is_enabled: bool

    @classmethod
    def for_target(cls, target: Target) -> "DependentLaunch":
        """Returns an instance that is enabled for CUDA sm_90 and later."""
        return cls(target.kind.name == "cuda" and has_dependent_launch(get_sm_version(target)))

    def emit_trigger(self) -> None:
        """Lets the next kernel start, once every block of this kernel has reached this point."""
        if self.is_enabled:
            ptx.griddepcontrol("launch_dependents")

    def emit_wait(self) -> None:
        """Waits until the earlier kernels are complete and their writes are visible."""
        if self.is_enabled:
            ptx.griddepcontrol("wait")

    def annotate_function(self, function: PrimFunc) -> PrimFunc:
        """Returns ``function`` with the launch attribute. **Every** kernel in it must wait."""
        return request_dependent_launch(function) if self.is_enabled else function
