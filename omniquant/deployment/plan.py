"""``omniquant plan``: what each scheme needs on a GPU, from the model's config alone."""

import bisect
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.layout import MANIFEST_FILE
from omniquant.checkpoint.manifest import Manifest
from omniquant.compiler.serving_memory import MemoryBudget, choose_budget, select_prefill_chunk
from omniquant.compiler.support import check_deployable
from omniquant.errors import OmniQuantError
from omniquant.models.hub import ModelSource, read_config
from omniquant.scheme import MIXED_NAME, Scheme
from omniquant.utils.paths import get_public_name
from omniquant.utils.sizes import format_size, parse_size

DEFAULT_SCHEMES = ("w4g128", "w3g64", "w3g128", "w2g32", "w2g64", "w2g128")
"""From the most accurate to the smallest."""
# The activations of these families overflow float16, which calibration would report only later.
_BFLOAT16_MODEL_TYPES = ("gemma3_text",)


@dataclass(frozen=True)
class SchemePlan:
    """The device memory of one scheme in MLC-LLM's engine. Sizes are in bytes."""

    scheme: str
    weight_bytes: int
    kv_cache_bytes: int
    workspace_bytes: int
    total_bytes: int
    fits: bool | None
    """None if no GPU memory was given."""
    context: int
    max_context: int | None
    """The longest context that fits, which may be 0. None if no GPU memory was given."""
    prefill_chunk: int
    command: str
    """The command line that builds the model with these limits."""


def plan(
    model: str | Path,
    *,
    gpu_memory: str | int | None = None,
    context: int | None = None,
    max_batch: int | None = None,
    schemes: Sequence[str | Scheme] = (),
    max_size: str | int | None = None,
) -> list[SchemePlan]:
    """Returns a ``SchemePlan`` for each scheme. It reads no weights, and needs no MLC-LLM or TVM.

    Args:
        model: A full-precision model or a checkpoint: a directory or a Hub name.
        gpu_memory: The GPU's capacity, in bytes or as text such as "8GiB".
        context: The maximum length of a conversation in tokens. The default is 8192, or the
            model's limit if that is lower.
        max_batch: The number of concurrent requests, each with a whole context. The default is
            one user.
        schemes: The default is a checkpoint's own scheme, or else ``DEFAULT_SCHEMES``.
        max_size: The limit on the weights of the scheme "mixed", which it makes the default.
            Without it, that scheme takes what ``gpu_memory`` leaves.

    Raises:
        OmniQuantError: An argument is invalid, or the model cannot be deployed.
    """
    gpu_bytes = None if gpu_memory is None else parse_size(gpu_memory, "--gpu-memory")
    limits = {
        "--max-size": f"{max_size}B" if isinstance(max_size, int) else max_size,
        "--gpu-memory": f"{gpu_memory}B" if isinstance(gpu_memory, int) else gpu_memory,
        "--context": context,
        "--max-batch": max_batch,
    }
    return [
        SchemePlan(
            scheme=budget.scheme.name,
            weight_bytes=budget.weight_bytes,
            kv_cache_bytes=budget.kv_cache_bytes,
            workspace_bytes=budget.workspace_bytes,
            total_bytes=budget.total_bytes,
            fits=None if gpu_bytes is None else budget.fits(gpu_bytes),
            context=budget.context,
            max_context=None if gpu_bytes is None else find_max_context(budget, gpu_bytes),
            prefill_chunk=budget.prefill_chunk,
            command=_format_deploy_command(model, budget.scheme, limits),
        )
        for budget in list_budgets(model, schemes, context, max_batch, gpu_bytes, max_size)
    ]


def _format_deploy_command(model: str | Path, scheme: Scheme, limits: Mapping[str, object]) -> str:
    if not scheme.needs_formats:
        limits = {**limits, "--max-size": None}
    options = [str(item) for pair in limits.items() if pair[1] is not None for item in pair]
    model_name = get_public_name(model).partition("@")[0].rpartition("/")[2]
    output = f"{model_name.removesuffix(f'-{scheme}')}-{scheme}-mlc"
    return shlex.join(
        ["omniquant", "deploy", str(model), "-q", scheme.name, *options, "-o", output]
    )


def list_budgets(
    model: str | Path,
    schemes: Sequence[str | Scheme],
    context: int | None,
    max_batch: int | None,
    gpu_memory_bytes: int | None,
    max_size: str | int | None,
) -> list[MemoryBudget]:
    """Validates the arguments, which are those of ``plan``, and returns each scheme's budget."""
    max_weight_bytes = None if max_size is None else parse_size(max_size, "--max-size")
    parsed_schemes = [Scheme.parse(scheme) for scheme in schemes]
    for scheme in parsed_schemes:
        scheme.check_deployable()
    architecture = Architecture.from_config(read_config(model))
    if (own_scheme := read_checkpoint_scheme(model)) is not None:
        if other_schemes := [scheme for scheme in parsed_schemes if scheme.name != own_scheme.name]:
            raise OmniQuantError(
                f"{model} is a {own_scheme} checkpoint, not {other_schemes[0]}; omit -q, or pass "
                "the full-precision model."
            )
        parsed_schemes = [own_scheme]
    elif not parsed_schemes:
        suffix = "_bf16" if architecture.model_type in _BFLOAT16_MODEL_TYPES else ""
        names = DEFAULT_SCHEMES if max_size is None else (MIXED_NAME,)
        parsed_schemes = [Scheme.parse(name + suffix) for name in names]
    for scheme in parsed_schemes:
        check_deployable(architecture, scheme, for_mlc_llm=True)
    if context is not None and context > architecture.max_context_length:
        raise OmniQuantError(
            f"--context is {context}, but the model's {architecture.context_limit_name} is "
            f"{architecture.max_context_length} tokens; pass that or less."
        )
    budgets = [
        choose_budget(architecture, scheme, context, max_batch, gpu_memory_bytes, max_weight_bytes)
        for scheme in parsed_schemes
    ]
    _check_weight_limit(budgets, gpu_memory_bytes, max_weight_bytes)
    return budgets


def _check_weight_limit(
    budgets: Sequence[MemoryBudget], gpu_memory_bytes: int | None, max_weight_bytes: int | None
) -> None:
    request = next((budget for budget in budgets if budget.scheme.needs_formats), None)
    if max_weight_bytes is None:
        if request and gpu_memory_bytes is None:
            raise OmniQuantError(
                f"Scheme {request.scheme} needs a size; pass --max-size or --gpu-memory."
            )
    elif request is None:
        largest = max(budgets, key=lambda budget: budget.weight_bytes)
        if largest.weight_bytes > max_weight_bytes:
            raise OmniQuantError(
                f"The weights take {format_size(largest.weight_bytes)} under {largest.scheme}, "
                f"more than --max-size; pass the full-precision model and -q {MIXED_NAME}."
            )


def read_checkpoint_scheme(model: str | Path) -> Scheme | None:
    """Returns the scheme of a checkpoint, or None for a full-precision model; reads no weights."""
    source = ModelSource.locate(model)
    if is_checkpoint(source.directory):
        return Manifest.read(source.directory / MANIFEST_FILE).parse_scheme()
    if source.read_config().get("quantization_config"):
        return Checkpoint.open(model).scheme  # It raises, and says whether `repack` can help.
    return None


def find_max_context(budget: MemoryBudget, gpu_memory_bytes: int) -> int:
    """Returns the longest context with which the weights and batch of ``budget`` fit, or 0."""

    def exceeds_memory(context: int) -> bool:
        candidate = select_prefill_chunk(replace(budget, context=context), gpu_memory_bytes)
        return not candidate.fits(gpu_memory_bytes)

    contexts = range(1, budget.architecture.max_context_length + 1)
    return bisect.bisect_left(contexts, True, key=exceeds_memory)
