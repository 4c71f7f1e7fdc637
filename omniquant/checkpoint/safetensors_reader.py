"""Reads tensors from a set of safetensors files, one at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy, which safetensors relies on)
from safetensors import SafetensorError, safe_open

from omniquant.errors import OmniQuantError
from omniquant.families.multimodal import strip_text_model_prefix

TensorSlice = tuple[int | slice, ...]
"""An index into a stored tensor. The empty tuple selects all of it."""

_LFS_POINTER_PREFIX = b"version https://git-lfs"


class TensorHeader(NamedTuple):
    """What a safetensors header records about one tensor."""

    dtype: str
    """In the notation of safetensors, such as ``BF16``."""
    shape: tuple[int, ...]


class SafetensorsReader:
    """Reads tensors by name. Those of a multimodal model have the names of a text-only model."""

    def __init__(
        self,
        directory: Path,
        file_names: Iterable[str],
        corruption_hint: str = "download or save it again",
        strips_prefix: bool = True,
    ) -> None:
        """Reads the headers of ``file_names``. ``corruption_hint`` ends the error for a bad one.

        If ``strips_prefix`` is false, a multimodal model's tensors keep their stored names.
        """
        self.directory = directory
        self.weight_map: dict[str, str] = {}
        """Maps each tensor name to the name of its file."""
        self._stored_names: dict[str, str] = {}
        for file_name in file_names:
            path = directory / file_name
            try:
                with safe_open(path, framework="np") as file:
                    keys = file.keys()
            except SafetensorError:
                with path.open("rb") as raw_file:
                    if raw_file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
                        raise OmniQuantError(
                            f"{path} is a Git LFS pointer; run `git lfs pull` in its directory."
                        ) from None
                raise OmniQuantError(f"{path} is corrupt; {corruption_hint}.") from None
            stored_names = {
                strip_text_model_prefix(key) if strips_prefix else key: key for key in keys
            }
            self.weight_map |= dict.fromkeys(stored_names, file_name)
            self._stored_names |= stored_names

    def __contains__(self, name: str) -> bool:
        return name in self.weight_map

    def read_headers(self) -> dict[str, TensorHeader]:
        """Returns the dtype and the shape of every tensor, by name."""
        headers = {}
        for file_name in dict.fromkeys(self.weight_map.values()):
            with safe_open(self.directory / file_name, framework="np") as file:
                for name in (key for key, value in self.weight_map.items() if value == file_name):
                    view = file.get_slice(self._stored_names[name])
                    headers[name] = TensorHeader(view.get_dtype(), tuple(view.get_shape()))
        return headers

    def read_tensor(self, name: str, framework: str = "np", index: TensorSlice = ()) -> Any:
        """Returns the tensor ``name`` at ``index``, for NumPy (``np``) or torch (``pt``)."""
        if name not in self:
            raise OmniQuantError(f"{self.directory} contains no tensor {name}.")
        with safe_open(self.directory / self.weight_map[name], framework=framework) as file:
            stored_name = self._stored_names[name]
            return file.get_slice(stored_name)[index] if index else file.get_tensor(stored_name)
