"""Loads the token samples on which a model and its baseline are both evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends.pytorch import TorchBackend
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.models.loading import resolve_torch_device
from omniquant.text import SELF_SOURCE, DataSources, normalize_sources
from omniquant.text.evaluation_samples import EvaluationSample, read_evaluation_samples
from omniquant.text.sampling import sample_windows
from omniquant.text.sequences import check_sample_shape

_DEFAULT_SEQ_LEN = 2048  # As in the OmniQuant paper.
_SELF_NUM_SAMPLES = 16
_SELF_SEQ_LEN = 512
# Differs from calibration's default seed of 0, which would reproduce the calibration samples.
_SELF_SEED = 2**31 - 1


@dataclass(frozen=True)
class EvaluationData:
    """The samples of an evaluation. Conversations differ in length."""

    samples: list[EvaluationSample]

    @property
    def seq_len(self) -> int:
        """The number of tokens in the longest sample."""
        return max(len(sample.input_ids) for sample in self.samples)


def load_evaluation_data(
    specs: Sequence[ModelSpec], data: DataSources, num_samples: int | None, seq_len: int | None
) -> EvaluationData:
    """Returns samples that are valid for every model.

    Args:
        specs: The models. The last is the baseline, which tokenizes or generates the text.
        data: ``"self"``, or one or several dataset names and paths.
        num_samples: The number of samples, or None for the default of ``data``.
        seq_len: The number of tokens in a sample of text, and the limit for a conversation. If
            None, text has the default of ``data``, and the limit is the shortest context length.

    Raises:
        OmniQuantError: ``seq_len`` exceeds a model's context length, the vocabularies differ, or
            ``data`` is invalid.
    """
    *models, baseline = specs
    is_self = normalize_sources(data) == (SELF_SOURCE,)
    max_tokens = seq_len or min(spec.context_length for spec in specs)
    if seq_len is None:
        seq_len = min(_SELF_SEQ_LEN if is_self else _DEFAULT_SEQ_LEN, max_tokens)
    check_sample_shape(1 if num_samples is None else num_samples, seq_len)
    for spec in specs:
        if seq_len > spec.context_length:
            raise OmniQuantError(
                f"A sequence length of {seq_len} exceeds the context length of {spec.name}; "
                f"use --seq-len {spec.context_length} or less."
            )
    for model in models:
        _check_same_vocabulary(model, baseline)
    if is_self:
        generated_ids = _generate_samples(baseline, num_samples or _SELF_NUM_SAMPLES, seq_len)
        samples = [
            EvaluationSample(input_ids, f"{SELF_SOURCE}, sample {number}")
            for number, input_ids in enumerate(generated_ids, start=1)
        ]
        return EvaluationData(samples)
    # The baseline's tokenizer is used because a converted model may lack the chat template.
    samples = read_evaluation_samples(data, baseline.tokenizer, num_samples, seq_len, max_tokens)
    baseline.check_token_id(max(int(sample.input_ids.max()) for sample in samples))
    return EvaluationData(samples)


def _generate_samples(spec: ModelSpec, num_samples: int, seq_len: int) -> Tensor:
    if spec.model_format != "transformers":
        raise OmniQuantError(
            f"{spec.name} cannot generate --data self, which requires PyTorch; "
            "pass a --baseline or other --data."
        )
    torch_spec = ModelSpec.open_in_pytorch(spec.name, spec.device, spec.blockwise)
    if torch_spec.runs_blockwise:
        raise OmniQuantError(
            f"{spec.name} runs block by block, which cannot generate --data self; "
            "pass other --data."
        )
    model = TorchBackend(spec.directory, resolve_torch_device(torch_spec.device)).model
    return sample_windows(model, spec.tokenizer, num_samples, seq_len, _SELF_SEED)


def _check_same_vocabulary(model: ModelSpec, baseline: ModelSpec) -> None:
    hint = "use the model that it was quantized from as --baseline"
    if model.vocab_size != baseline.vocab_size:
        raise OmniQuantError(
            f"{model.name} has vocab_size {model.vocab_size}, but the baseline "
            f"{baseline.name} has vocab_size {baseline.vocab_size}; {hint}."
        )
    if model.tokenizer.get_vocab() != baseline.tokenizer.get_vocab():
        raise OmniQuantError(
            f"{model.name} and the baseline {baseline.name} have different tokenizers; {hint}."
        )
