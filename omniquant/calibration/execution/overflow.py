"""Rejects a model whose activations exceed the range of the scheme's inference dtype."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.distributed import CPU, ProcessGroup
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.quantizer.qparams import get_inference_dtype
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from omniquant.utils.progress import logger, track_progress

# The fraction of the dtype's range above which a warning is logged.
_WARNING_THRESHOLD = 0.75
# The fraction above which the model is checked again after distillation has changed its scales.
_RECHECK_THRESHOLD = 0.5


class ModelOverflowError(OmniQuantError):
    """An activation overflows. No run with this scheme can finish, so only its samples are kept."""


def get_max_activation(scheme: Scheme) -> float:
    """Returns the largest finite value of ``scheme.dtype``."""
    return torch.finfo(get_inference_dtype(scheme)).max


def check_absmax(module: str, absmax: float, scheme: Scheme) -> None:
    """Raises ModelOverflowError for ``module`` if ``absmax`` is NaN or exceeds ``scheme.dtype``."""
    if absmax <= get_max_activation(scheme):
        return
    if not math.isfinite(absmax) or scheme.dtype == "bfloat16":
        raise ModelOverflowError(f"{module} produces NaN or infinity; check its weights.")
    raise ModelOverflowError(
        f"{module} reaches {absmax:,.0f}, but {scheme} runs in float16, whose maximum is "
        f"{get_max_activation(scheme):,.0f}; use -q {replace(scheme, dtype='bfloat16')}."
    )


def requires_overflow_recheck(absmax: float, scheme: Scheme) -> bool:
    """Returns whether a small change of the weights could make ``absmax`` exceed the dtype."""
    return absmax > _RECHECK_THRESHOLD * get_max_activation(scheme)


def warn_if_near_overflow(absmax: float, scheme: Scheme) -> None:
    """Logs a warning if ``absmax`` is close to the largest value of ``scheme.dtype``."""
    max_activation = get_max_activation(scheme)
    if absmax > _WARNING_THRESHOLD * max_activation:
        logger.warning(
            f"Activations reach {absmax:,.0f}, near the maximum of {max_activation:,.0f}; "
            f"-q {replace(scheme, dtype='bfloat16')} has a wider range."
        )


@torch.no_grad()
def check_activation_overflow(
    fp_model: FullPrecisionModel,
    config: CalibrationConfig,
    input_ids: Tensor,
    process_group: ProcessGroup,
    hidden_state_device: torch.device = CPU,
) -> Tensor:
    """Runs ``input_ids`` [num_samples, seq_len] through ``fp_model``, and checks all activations.

    Between blocks, the hidden states are stored on ``hidden_state_device``.

    Returns:
        The last block's output, [num_samples, seq_len, state_size].

    Raises:
        ModelOverflowError: An activation or a logit exceeds the range of ``config.scheme.dtype`` on
            any rank.
    """
    architecture, device = config.architecture, process_group.device

    def check_all_ranks(module: str, local_absmax: float) -> None:
        check_absmax(module, process_group.max_across_ranks(local_absmax), config.scheme)

    hidden_states = fp_model.embed_input_ids(
        input_ids, fp_model.read_weight(fp_model.embedding_name)
    ).to(hidden_state_device)
    check_all_ranks(fp_model.embedding_name, hidden_states.abs().max().item())
    blocks = fp_model.create_runners(input_ids.shape[1], device)
    for index, block in enumerate(track_progress(blocks, "Running the full-precision model")):
        # LET may still scale down the activations at these sites.
        let_sites = config.recipe.select_let_sites(architecture.get_sites(index))
        with block.observe_absmax(let_sites) as get_absmax:
            block.forward_all(
                fp_model.read_block_parameters(index, device), hidden_states, outputs=hidden_states
            )
        check_all_ranks(architecture.get_block_name(index), get_absmax())
    head_weight = fp_model.read_weight(fp_model.head_name)
    head_inputs = fp_model.iter_head_inputs(hidden_states[:1], device)
    check_all_ranks(architecture.family.lm_head, compute_head_absmax(head_weight, head_inputs))
    return hidden_states


def compute_head_absmax(head_weight: Tensor, input_chunks: Iterable[Tensor]) -> float:
    """Returns the absmax of the LM head's inputs and logits.

    ``head_weight`` is [vocab_size, embedding_dim], and each chunk is [token_count, embedding_dim].
    """
    absmaxes = []
    for chunk in input_chunks:
        head_weight = head_weight.to(chunk)
        absmaxes += [chunk.abs().max(), (chunk @ head_weight.T).abs().max()]
    return torch.stack(absmaxes).max().item()
