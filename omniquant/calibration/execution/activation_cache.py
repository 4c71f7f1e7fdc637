"""Storage for the hidden states of all samples between two blocks, in memory or on disk."""

import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

# The number of tokens in a forward pass without gradients.
BATCH_TOKENS = 2048


class DiskActivationCache:
    """A tensor of ``shape`` and ``dtype`` in a file, indexed along its first dimension.

    The file in ``directory`` is anonymous, so it disappears with the process. It is not
    memory-mapped, because a full disk would then raise SIGBUS instead of OSError.
    """

    def __init__(
        self, shape: tuple[int, int, int], directory: Path, dtype: torch.dtype = torch.float32
    ) -> None:
        self.shape = shape
        self._dtype = dtype
        self._sample_bytes = shape[1] * shape[2] * dtype.itemsize
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, sample_indices: Tensor | slice) -> Tensor:
        indices = torch.arange(len(self))[sample_indices].tolist()
        samples = torch.empty(len(indices), *self.shape[1:], dtype=self._dtype)
        for index, sample in zip(indices, samples, strict=True):
            self._file.seek(index * self._sample_bytes)
            if self._file.readinto(sample.numpy().data) != self._sample_bytes:
                raise IndexError(f"Sample {index} has not been written.")
        return samples

    def __setitem__(self, sample_indices: slice, samples: Tensor) -> None:
        self._file.seek(range(len(self))[sample_indices].start * self._sample_bytes)
        self._file.write(samples.to("cpu", self._dtype).contiguous().numpy().data)
        self._file.flush()


ActivationCache = Tensor | DiskActivationCache
"""Hidden states, float32 [num_samples, seq_len, state_size]."""


def allocate_activation_cache(
    shape: tuple[int, int, int], location: torch.device | Path, dtype: torch.dtype = torch.float32
) -> ActivationCache:
    """Returns an uninitialized cache of ``shape``; ``location`` is a device or a directory."""
    if isinstance(location, Path):
        return DiskActivationCache(shape, location, dtype)
    return torch.empty(shape, dtype=dtype, device=location)


def get_index_device(cache: ActivationCache) -> torch.device:
    """Returns the device for index tensors of ``cache``. Indexing from another one synchronizes."""
    return cache.device if isinstance(cache, Tensor) else torch.device("cpu")


def iter_batches(cache: ActivationCache, sample_indices: slice = slice(None)) -> Iterator[slice]:
    """Splits ``sample_indices`` of ``cache`` into slices of about ``BATCH_TOKENS`` tokens."""
    batch_size, indices = max(1, BATCH_TOKENS // cache.shape[1]), range(len(cache))[sample_indices]
    return (slice(start, min(start + batch_size, indices.stop)) for start in indices[::batch_size])
