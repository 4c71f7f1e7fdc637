"""The manifest of a bundle. All paths are relative to the directory that it is extracted to."""

from pathlib import Path

from pydantic import BaseModel

from omniquant.architecture import Architecture
from omniquant.benchmark.kernel_check import OutputSpecs
from tvm_schedules.cuda.config import KernelConfig
from tvm_schedules.ops.linear import LinearOp

MANIFEST_FILE = "manifest.json"
CUBIN_DIRECTORY = "cubins"


class Candidate(BaseModel):
    """A shared library with one kernel, and its config (None on the CPU)."""

    library: Path
    config: KernelConfig | None


class KernelEntry(BaseModel):
    """A linear operation, and the kernels that were compiled for it."""

    name: str
    op: LinearOp
    output_specs: OutputSpecs
    candidates: list[Candidate]
    """The first has the config that whole models are compiled with."""


class SchemeEntry(BaseModel):
    """The compiled model of one scheme, and the individual kernels of its matrices."""

    library_directory: Path
    matrices: list[KernelEntry]
    second_library_directory: Path | None = None
    """The model of the manifest's ``second_shape``."""


class CalibrationWorkload(BaseModel):
    """The model of which two blocks are calibrated. None selects the default recipe's value."""

    architecture: Architecture
    sample_count: int | None = None
    sequence_length: int | None = None


class BundleManifest(BaseModel):
    """Everything that a bundle holds, and the workload to time."""

    target: str
    shape: str
    layer_count: int
    edge_case_kernels: list[KernelEntry]
    small_model_directory: Path
    schemes: dict[str, SchemeEntry]
    timed_token_counts: tuple[int, int, int]
    """For the decode, small-batch and prefill kernels."""
    prompt_tokens: int
    generated_tokens: int
    context_lengths: tuple[int, ...] = ()
    """The longer prompts after which decoding is also timed."""
    second_shape: str | None = None
    calibration: CalibrationWorkload | None = None
    first_sources: list[Path] = []
    """The CUDA sources of the correctness and decode stages."""
    later_sources: list[Path] = []
    """The other CUDA sources, in order of use."""

    @classmethod
    def read(cls, bundle_directory: Path) -> "BundleManifest":
        """Returns the manifest of an extracted bundle."""
        return cls.model_validate_json((bundle_directory / MANIFEST_FILE).read_bytes())
