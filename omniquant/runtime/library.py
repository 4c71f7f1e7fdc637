"""A compiled model without its weights: a shared library and the metadata needed to call it."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from omniquant.architecture import Architecture
from omniquant.compiler.context import get_uniform_window
from omniquant.errors import OmniQuantError
from omniquant.utils.paths import expand_home
from tvm_schedules.layout import LAYOUT_VERSION, MatrixFormat, count_array_bytes

SHARED_LIBRARY_FILE = "model.so"
METADATA_FILE = "library.json"
PREFILL_CHUNK_SIZE = 2048
"""The maximum token count of one prefill call, for which memory is planned."""
MAX_LOGITS_TOKENS = 256
"""The maximum number of tokens whose logits one call computes."""


def get_prefill_chunk_size(architecture: Architecture) -> int:
    """Returns the maximum token count of one prefill call of ``architecture``.

    A chunk fits in a uniform sliding window, within which GPUs have a faster attention kernel.
    """
    return min(PREFILL_CHUNK_SIZE, get_uniform_window(architecture) or PREFILL_CHUNK_SIZE)


class Parameter(BaseModel):
    """One weight tensor that the compiled functions take."""

    model_config = ConfigDict(frozen=True)

    name: str
    shape: tuple[int, ...]
    dtype: str
    matrix: MatrixFormat | None = None
    """The packed matrix that the tensor belongs to, or None for a norm weight or a bias."""
    array: str | None = None
    """The tensor's key in ``matrix.arrays``."""

    @property
    def nbytes(self) -> int:
        """The size of the tensor."""
        return count_array_bytes(self.shape, self.dtype)


class Library(BaseModel):
    """The content of ``library.json``, and the directory that it was read from."""

    layout_version: int
    tvm_version: str
    scheme: str
    layer_formats: dict[str, str] | None = None
    """The formats of a mixed scheme."""
    dtype: str
    architecture: Architecture
    target: dict[str, Any]
    parameters: list[Parameter]
    """In argument order."""
    directory: Path = Field(default=Path(), exclude=True)

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Reads the metadata in ``directory``.

        Raises:
            OmniQuantError: The library is damaged, incomplete, or has another weight layout.
        """
        hint = f"rebuild it with `omniquant compile CHECKPOINT -o {directory}`"
        try:
            library = cls.model_validate_json((directory / METADATA_FILE).read_bytes())
        except ValidationError:
            raise OmniQuantError(
                f"{directory} is damaged or was built by another release; {hint}."
            ) from None
        if library.layout_version != LAYOUT_VERSION:
            raise OmniQuantError(
                f"{directory} has weight layout {library.layout_version} and this release reads "
                f"{LAYOUT_VERSION}; {hint}."
            )
        if not (directory / SHARED_LIBRARY_FILE).is_file():
            raise OmniQuantError(f"{directory / SHARED_LIBRARY_FILE} is missing; {hint}.")
        library.directory = directory
        return library

    @property
    def weight_bytes(self) -> int:
        """The total size of ``parameters``."""
        return sum(parameter.nbytes for parameter in self.parameters)


def is_compiled(directory: str | Path) -> bool:
    """Returns whether ``directory`` holds a compiled library."""
    return (expand_home(directory) / METADATA_FILE).is_file()
