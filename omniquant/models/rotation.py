"""Rotations that fold into the weights, as in QuaRot (Ashkboos et al., arXiv 2404.00456).

An orthogonal matrix R after one layer and its inverse before the next leave the model's function
unchanged. R spreads each outlier over all channels, which narrows the range of a weight group.

``value``
    Rotates each head's channels between the value projection and the output projection.
``residual``
    Rotates the residual stream. An RMSNorm commutes with R only if its weight is one, so that
    weight moves into the layers that read the norm. The LM head absorbs the final norm's weight,
    and therefore cannot be tied to the embedding.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from omniquant.architecture import Architecture
from omniquant.families import SmoothingSite
from omniquant.models.lazy_weights import LazyWeights

_Transform = Callable[[Tensor], Tensor]

# The layers of every other kind of site write to the residual stream.
_RESIDUAL_READER_KINDS = ("qkv", "mlp")
# Limits the complex temporaries for a matrix as large as an embedding.
_CHUNK_ELEMENTS = 2**22


def rotate_channels(tensor: Tensor, dim: int) -> Tensor:
    """Returns the float32 ``tensor`` with a fixed orthogonal matrix applied along ``dim``.

    The matrix is random signs followed by the discrete Hartley transform. Its entries are nearly as
    even as those of a Hadamard matrix, and it exists for every size.
    """
    vectors = tensor.movedim(dim, -1)
    size = vectors.shape[-1]
    signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(size)) * 2.0 - 1
    rows = vectors.reshape(-1, size)
    rotated = torch.empty_like(rows)
    chunk_rows = max(1, _CHUNK_ELEMENTS // size)
    for chunk, output in zip(rows.split(chunk_rows), rotated.split(chunk_rows), strict=True):
        spectrum = torch.fft.fft(chunk * signs, norm="ortho")
        torch.sub(spectrum.real, spectrum.imag, out=output)
    return rotated.view(vectors.shape).movedim(-1, dim).contiguous()


def list_possible_rotations(architecture: Architecture) -> list[str]:
    """Returns the rotations that fold into the weights of ``architecture``."""
    rotations = architecture.family.rotations
    return [name for name in rotations if name != "residual" or not architecture.tied]


def view_last_projection(
    architecture: Architecture, layer: str, rows: Tensor, row_count: int
) -> Tensor:
    """Returns a view of the ``row_count`` rows of the value or up projection in a fused layer.

    Args:
        architecture: Supplies the layout of fused layers.
        layer: The block-relative name of the layer, which may also hold only that projection.
        rows: [out_features, ...], such as the layer's weight or bias.
        row_count: The projection's ``out_features``.

    Returns:
        [run_count, row_count / run_count, ...], where each run is a range of adjacent rows.
    """
    family = architecture.family
    is_interleaved = layer == family.fused_qkv and not family.has_concatenated_projections
    run_count = architecture.num_kv_heads if is_interleaved else 1
    return rows.unflatten(0, (run_count, -1))[:, -row_count // run_count :]


class RotatedWeights(LazyWeights):
    """The parameters in ``model_directory`` with ``rotations`` folded in, which are then float32.

    Each rotation must be in ``list_possible_rotations``.
    """

    def __init__(self, model_directory: Path, rotations: Collection[str]) -> None:
        super().__init__(model_directory)
        self._transforms: dict[str, list[_Transform]] = defaultdict(list)
        if "residual" in rotations:
            self._add_transforms(self._iter_residual_transforms())
        if "value" in rotations:
            self._add_transforms(self._iter_value_transforms())

    def __getitem__(self, name: str) -> Tensor:
        """Reads the parameter ``name``, and applies its part of each rotation."""
        parameter = super().__getitem__(name)
        for transform in self._transforms.get(name, ()):
            parameter = transform(parameter.float())
        return parameter

    def _add_transforms(self, transforms: Iterable[tuple[str, _Transform]]) -> None:
        for name, transform in transforms:
            self._transforms[name].append(transform)

    def _iter_sites(self) -> Iterator[tuple[str, SmoothingSite]]:
        """Yields each site of each block, with the prefix of the block's parameter names."""
        architecture = self.architecture
        for index in range(architecture.num_layers):
            for site in architecture.get_sites(index):
                yield f"{architecture.get_block_name(index)}.", site

    def _iter_residual_transforms(self) -> Iterator[tuple[str, _Transform]]:
        family = self.architecture.family
        yield f"{family.embedding}.weight", partial(rotate_channels, dim=1)
        yield from self._iter_norm_transforms("", family.final_norm, [family.lm_head])
        for prefix, site in self._iter_sites():
            if site.kind in _RESIDUAL_READER_KINDS:
                assert site.smooth_layer is not None
                yield from self._iter_norm_transforms(
                    prefix, site.smooth_layer, site.input_consumers
                )
            else:
                for layer, leaf in product(site.balance_layers, ("weight", "bias")):
                    yield f"{prefix}{layer}.{leaf}", partial(rotate_channels, dim=0)

    def _iter_norm_transforms(
        self, prefix: str, norm: str, consumers: Iterable[str]
    ) -> Iterator[tuple[str, _Transform]]:
        norm_name, offset = f"{prefix}{norm}.weight", self.architecture.family.norm_offset
        read_unrotated = super().__getitem__

        def absorb_norm(weight: Tensor) -> Tensor:
            return rotate_channels(weight * (read_unrotated(norm_name).float() + offset), dim=1)

        yield norm_name, partial(torch.full_like, fill_value=1 - offset)
        for layer in consumers:
            yield f"{prefix}{layer}.weight", absorb_norm

    def _iter_value_transforms(self) -> Iterator[tuple[str, _Transform]]:
        architecture = self.architecture

        def rotate_heads(tensor: Tensor, dim: int) -> Tensor:
            by_head = tensor.unflatten(dim, (-1, architecture.head_dim))
            return rotate_channels(by_head, dim + 1).flatten(dim, dim + 1)

        def rotate_value_rows(layer: str, parameter: Tensor) -> Tensor:
            rotated = parameter.clone(memory_format=torch.contiguous_format)
            value_size = architecture.num_kv_heads * architecture.head_dim
            values = view_last_projection(architecture, layer, rotated, value_size)
            values.copy_(rotate_heads(values, dim=1))
            return rotated

        for prefix, site in self._iter_sites():
            if site.through_attention and (value_layer := site.smooth_layer):
                for leaf in ("weight", "bias"):
                    yield f"{prefix}{value_layer}.{leaf}", partial(rotate_value_rows, value_layer)
                for layer in site.balance_layers:
                    yield f"{prefix}{layer}.weight", partial(rotate_heads, dim=1)
