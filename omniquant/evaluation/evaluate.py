"""``omniquant eval``: perplexity, and divergence from a baseline."""

from dataclasses import replace
from pathlib import Path

from omniquant.evaluation.data import load_evaluation_data
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.results import Evaluation
from omniquant.evaluation.scoring import score_samples
from omniquant.text import DataSources


def eval(
    model: str | Path,
    data: DataSources,
    *,
    windows: int | None = None,
    seq_len: int | None = None,
    baseline: str | Path | None = None,
    backend: str | None = None,
    device: str = "auto",
    quantization: str | None = None,
    model_lib: str | Path | None = None,
    blockwise: bool = False,
) -> Evaluation:
    """Returns the perplexity of ``model`` on ``data``, and its divergence from ``baseline``.

    Args:
        model: A checkpoint, a full-precision model, or the output directory of
            ``omniquant compile`` or ``mlc_llm convert_weight``.
        data: One or several dataset names and paths, or ``"self"`` for text that ``baseline``
            generates (``model`` if there is no baseline). Each conversation is one sample.
        windows: The number of samples. Defaults to all in ``data``, or 16 for ``"self"``.
        seq_len: Tokens per sample. Defaults to 2048, or 512 for ``"self"``, capped at the
            context length of both models. A conversation is scored whole up to that context
            length, or up to ``seq_len`` if it is given.
        baseline: A checkpoint or full-precision model to compare with. It always runs in PyTorch.
        backend: ``torch``, ``tvm`` or ``mlc``. The default depends on the format of ``model``.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        quantization: An upstream MLC-LLM scheme to convert a full-precision ``model`` to.
        model_lib: The output of ``mlc_llm compile``. By default it is compiled on demand.
        blockwise: Whether PyTorch loads one block at a time even if the model fits in memory.
    """
    specs = [ModelSpec.open(model, backend, device, quantization, model_lib, blockwise)]
    if baseline is not None:
        specs.append(ModelSpec.open_in_pytorch(baseline, device, blockwise))
    evaluation_data = load_evaluation_data(specs, data, windows, seq_len)
    samples, tokenizing_spec = evaluation_data.samples, specs[-1]
    if any(sample.messages is not None for sample in samples):
        tokenizing_spec.check_chat_template()
    scores = score_samples(samples, *(spec.load(evaluation_data.seq_len) for spec in specs))
    return replace(
        scores.summarize(tokenizing_spec.tokenizer),
        simulated=any(spec.is_simulated for spec in specs),
        baseline_is_source=None if baseline is None else specs[1].is_source_of(specs[0]),
    )
