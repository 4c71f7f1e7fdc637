"""The token ids that a run calibrates on."""

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from omniquant.calibration.config import Request
from omniquant.calibration.distributed import Ranks
from omniquant.calibration.execution.block_runner import compute_dtype
from omniquant.calibration.execution.fp_model import FloatModel
from omniquant.calibration.execution.overflow import survey
from omniquant.calibration.planning.placement import Plan
from omniquant.calibration.resume.journal import Journal
from omniquant.errors import OmniQuantError
from omniquant.text import calibration_windows
from omniquant.text.decoding import batch_size
from omniquant.text.sampling import sample_windows
from omniquant.text.sources import CORPORA, read_documents
from omniquant.utils.paths import expand_home

# The largest activations belong to the first token and the first delimiters, so a short text
# finds most overflows.
_PROBE_TEXT = "Rivers run to the sea.\n\nQ: What is 12 + 30?\nA: It is 42, of course."


def check_source_exists(data: str) -> None:
    """Text is tokenized once the model is downloaded; a mistyped name should not wait for that."""
    if data.lower() not in CORPORA and not expand_home(data).exists():
        read_documents(data, "calibration")


def probe_window(tokenizer: PreTrainedTokenizerBase, request: Request) -> Tensor:
    ids = tokenizer.encode(_PROBE_TEXT)[: request.architecture.max_positions]
    return _checked(torch.tensor([ids]), tokenizer, request)


def read_windows(data: str, tokenizer: PreTrainedTokenizerBase, request: Request) -> Tensor:
    recipe = request.recipe
    windows = calibration_windows(data, tokenizer, recipe.samples, recipe.seq_len, request.seed)
    return _checked(windows, tokenizer, request)


def sampled_windows(
    model: FloatModel,
    tokenizer: PreTrainedTokenizerBase,
    plan: Plan,
    ranks: Ranks,
    journal: Journal,
) -> Tensor:
    """In rounds of one batch for each rank. The journal keeps every finished round."""
    request = plan.request
    samples, seq_len = request.recipe.sampled_windows(plan.samples_text), request.recipe.seq_len
    windows = journal.sampled.view(len(journal.sampled), seq_len)
    if len(windows) == samples:
        return windows
    # Sampling can take long, and an overflow should not wait for it.
    survey(model, request, probe_window(tokenizer, request), ranks)
    sampler = model.whole(ranks.device, compute_dtype(ranks.device), plan.kept_blocks)
    batch = int(-ranks.max(-batch_size(sampler, seq_len)))
    while (done := len(windows)) < samples:
        fresh = torch.zeros(min(batch * ranks.count, samples - done), seq_len, dtype=torch.int64)
        if len(rows := ranks.own(torch.arange(len(fresh)))):
            part = slice(done + int(rows[0]), done + int(rows[-1]) + 1)
            fresh[rows] = sample_windows(
                sampler, tokenizer, samples, seq_len, request.seed, part=part, batch=batch
            )
        fresh = ranks.sum_in_place(fresh.to(ranks.device)).cpu()
        windows = torch.cat([windows, _checked(fresh, tokenizer, request)])
        if ranks.is_first:
            journal.save_sampled(windows)
    return windows


def mixed_windows(read: Tensor, sampled: Tensor, seed: int) -> Tensor:
    """Shuffled, so that the held-out windows and every rank get both kinds."""
    windows = torch.cat([read, sampled])
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))]


def _checked(windows: Tensor, tokenizer: PreTrainedTokenizerBase, request: Request) -> Tensor:
    if (largest := int(windows.max())) >= (vocab_size := request.architecture.vocab_size):
        raise OmniQuantError(
            f"The tokenizer in {tokenizer.name_or_path} gives the id {largest}, and the model has "
            f"only {vocab_size} tokens; copy the model's own tokenizer there."
        )
    return windows
