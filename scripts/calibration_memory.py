"""Measures the peak RAM and the time of a calibration, on random blocks of Llama-3-8B's size.

python -m scripts.calibration_memory MODEL --blocks 2 [FLAGS OF quantize]
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import save_file

from omniquant.checkpoint.auxiliary_files import copy_auxiliary_files
from omniquant.checkpoint.layout import CONFIG_FILE, INDEX_FILE
from omniquant.families import FAMILIES
from omniquant.models.hub import read_config, resolve_model
from omniquant.models.meta_model import create_meta_model
from scripts.cli import run_command

_LLAMA3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
_MINIMAL_RUN_FLAGS = ("-q", "w3g128", "--samples", "2", "--seq-len", "8", "--device", "cpu")


def write_random_model(directory: Path, source: Path, overrides: dict[str, Any]) -> None:
    """Writes ``source``'s tokenizer, its config with ``overrides``, and random weights.

    Each tensor has its own file in ``directory``, and all blocks have the same values.
    """
    copy_auxiliary_files(source, directory)
    (directory / CONFIG_FILE).write_text(json.dumps(read_config(source) | overrides))
    weight_map, tensors_by_role = {}, {}
    blocks_prefix = FAMILIES[read_config(directory)["model_type"]].blocks
    for index, (name, parameter) in enumerate(create_meta_model(directory).named_parameters()):
        shape = parameter.shape
        role = name.removeprefix(f"{blocks_prefix}.").lstrip("0123456789")
        if role not in tensors_by_role:
            values = torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else torch.ones(shape)
            tensors_by_role[role] = values.bfloat16()
        weight_map[name] = f"model-{index:05}.safetensors"
        save_file({name: tensors_by_role[role]}, directory / weight_map[name])
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


def main(
    model: Annotated[str, typer.Argument(help="A small Llama, for its tokenizer and config.")],
    flags: Annotated[list[str] | None, typer.Argument(help="Flags for quantize.")] = None,
    blocks: int = 2,
    vocabulary: int = 128256,
) -> None:
    """Calibrate random blocks of Llama-3-8B's size, and print the peak RAM and the time."""
    overrides = _LLAMA3_8B | {"num_hidden_layers": blocks, "vocab_size": vocabulary}
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory) / "fp").mkdir()
        # In another process, because a child inherits its parent's ru_maxrss.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_random_model, directory, resolve_model(model), overrides).result()
        command = [sys.executable, "-m", "omniquant", "quantize"]
        command += [str(directory), "-o", f"{temporary_directory}/out"]
        command += [*_MINIMAL_RUN_FLAGS, *(flags or ())]
        start_time = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        elapsed = time.perf_counter() - start_time
    if status:
        raise typer.Exit(1)
    peak_gib, cpu_seconds = usage.ru_maxrss / 2**20, usage.ru_utime + usage.ru_stime
    print(f"{blocks} blocks: {peak_gib:.2f} GiB, {cpu_seconds:.0f} CPU seconds in {elapsed:.0f} s")


if __name__ == "__main__":
    run_command(main, ignore_unknown_options=True)
