"""Measures per-channel activation ranges at the smoothing sites, the inputs of linear layers."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from omniquant.architecture import Architecture
from omniquant.checkpoint import Manifest
from omniquant.evaluation.backends.blockwise import BlockwiseBackend
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.report.clipping import RTN_STAGE
from omniquant.evaluation.report.findings import BlockArrays
from omniquant.families import SmoothingSite
from omniquant.models.loading import resolve_torch_device


def get_reported_sites(architecture: Architecture) -> list[SmoothingSite]:
    """Returns the sites outside experts, since a sample may route no token to an expert."""
    return [site for site in architecture.list_distinct_sites() if site.expert_index is None]


def has_transformation(manifest: Manifest) -> bool:
    """Returns whether any block was stored with an equivalent transformation (LET)."""
    has_let_setting = bool(manifest.settings.get("transform_sites"))
    return any(
        # Version 0.1.0 wrote no summaries.
        block.summary.let_scales if block.summary else has_let_setting and block.kept != RTN_STAGE
        for block in manifest.blocks
    )


def measure_channel_absmax(spec: ModelSpec, input_ids: Tensor) -> BlockArrays:
    """Runs the int64 ``input_ids`` ``[seq_len]`` through the model ``spec`` in PyTorch.

    One sample needs each block only once, so the model always runs block by block.

    Returns:
        For each block, the absmax ``[in_features]`` of each site's input, keyed by site name.
    """

    def record_absmax(
        block_absmax: dict[str, np.ndarray], site_name: str, _: nn.Module, inputs: tuple[Tensor]
    ) -> None:
        block_absmax[site_name] = inputs[0].abs().flatten(0, -2).amax(0).float().cpu().numpy()

    device = resolve_torch_device(ModelSpec.open_in_pytorch(spec.name, spec.device).device)
    backend = BlockwiseBackend(spec.directory, device)
    absmax: BlockArrays = [{} for _ in backend.blocks]
    for index, (block, block_absmax) in enumerate(zip(backend.blocks, absmax, strict=True)):
        for site in backend.architecture.get_sites(index):
            if site.expert_index is not None:
                continue
            hook = partial(record_absmax, block_absmax, site.name)
            # Prepended, to observe the input before the hook of a simulated scheme quantizes it.
            block.get_submodule(site.input_module).register_forward_pre_hook(hook, prepend=True)
    backend.run_blocks([input_ids])
    return absmax
