"""Times the default recipe on two random blocks, and extrapolates to a whole model."""

import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import omniquant
from omniquant.testing import make_tiny_tokenizer
from omniquant.utils.progress import logger
from scripts.gpu_check.manifest import CalibrationWorkload

_BLOCK_COUNT = 2
_SCHEME = "w3g128"


class _TimestampHandler(logging.Handler):
    """Collects each message with the seconds since the handler's creation."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[float, str]] = []
        self._start_time = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((time.monotonic() - self._start_time, record.getMessage()))


def time_calibration(workload: CalibrationWorkload, device: str) -> dict[str, Any]:
    """Calibrates two blocks of ``workload`` on the torch ``device``.

    Returns:
        The result of ``extrapolate_duration``, the timed "messages", and "peak_gpu_bytes".
    """
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        _save_random_model(workload, device, model_directory)
        torch.cuda.empty_cache()
        handler = _TimestampHandler()
        logger.addHandler(handler)
        try:
            omniquant.quantize(
                model_directory,
                _SCHEME,
                Path(directory, "checkpoint"),
                samples=workload.sample_count,
                seq_len=workload.sequence_length,
                device=device,
            )
            logger.info("Calibration finished.")
        finally:
            logger.removeHandler(handler)
    return extrapolate_duration(handler.messages, workload.architecture.num_layers) | {
        "messages": handler.messages,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None,
        "transformers": transformers.__version__,
    }


def extrapolate_duration(messages: Sequence[tuple[float, str]], layer_count: int) -> dict[str, Any]:
    """Splits the timed log ``messages`` of a two-block run into phases, and scales each.

    The second block stands for every block, because the first includes warm-up. Generation and
    distillation are scaled by the block count although the LM head's share of them is constant, so
    the estimate is high rather than low.

    Returns:
        "phases", with each phase's measured seconds and its seconds for ``layer_count`` blocks, and
        their sum as "minutes".
    """

    def find_time(prefix: str) -> float:
        return max(seconds for seconds, text in messages if text.startswith(prefix))

    generation_end, first_block_end, second_block_end = map(
        find_time, ("Generated ", "Block 1/", "Block 2/")
    )
    ratio = layer_count / _BLOCK_COUNT
    measurements = {
        "loading and generation": (generation_end, ratio),
        "vocabulary and first block": (first_block_end - generation_end, 1),
        "each later block": (second_block_end - first_block_end, layer_count - 1),
        "distillation and writing": (messages[-1][0] - second_block_end, ratio),
    }
    phases = {name: (seconds, seconds * factor) for name, (seconds, factor) in measurements.items()}
    return {"phases": phases, "minutes": sum(scaled for _, scaled in phases.values()) / 60}


def _save_random_model(workload: CalibrationWorkload, device: str, directory: Path) -> None:
    architecture, tokenizer = workload.architecture, make_tiny_tokenizer()
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=architecture.hidden_size,
        intermediate_size=architecture.intermediate_size,
        num_hidden_layers=_BLOCK_COUNT,
        num_attention_heads=architecture.num_heads,
        num_key_value_heads=architecture.num_kv_heads,
        head_dim=architecture.head_dim,
        vocab_size=architecture.vocab_size,
        max_position_embeddings=architecture.max_positions,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
