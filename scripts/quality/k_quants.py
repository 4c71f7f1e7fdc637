"""Runs the llama.cpp baseline: a K-quant of GPT-2, with an importance matrix.

Needs `gguf`, and `llama-imatrix` and `llama-quantize` on the PATH. The weights are dequantized and
scored like any other model's, so the error of llama.cpp's 8-bit activations is not counted.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import typer

from omniquant.errors import OmniQuantError
from omniquant.models.hub import resolve_model
from omniquant.models.loading import load_model, load_tokenizer
from omniquant.text import calibration_windows

WEIGHT_BYTES_FILE = "weight_bytes.json"


def map_parameters(model: Any) -> dict[str, torch.Tensor]:
    """Returns views of the parameters of ``model`` by their GGUF names, in GGUF's orientation."""
    import gguf

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, model.config.n_layer)
    return {
        name_map.get_name(name, (".weight", ".bias")): (
            # GPT-2's Conv1D layers store [in_features, out_features].
            parameter.data.T if ".h." in name and parameter.ndim == 2 else parameter.data
        )
        for name, parameter in model.named_parameters()
    }


def write_gguf(path: Path, model: Any, tokenizer: Any) -> None:
    """Writes the GPT-2 ``model`` in float32, and its ``tokenizer``, to ``path``."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    for name, parameter in map_parameters(model).items():
        writer.add_tensor(name, parameter.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_dequantized(path: Path, model: Any) -> int:
    """Loads the GGUF file ``path`` into ``model``, and returns the size of its weights in bytes.

    Unquantized tensors count as float16, which is how this project stores them.
    """
    import gguf

    parameters, weight_bytes = map_parameters(model), 0
    for tensor in gguf.GGUFReader(path).tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        parameters.pop(tensor.name).copy_(torch.tensor(values))
        weight_bytes += min(tensor.n_bytes, 2 * tensor.n_elements)
    assert not parameters, f"{path} lacks {list(parameters)}."
    return weight_bytes


def main(
    model: str, type_name: str, output: Path, data: str, samples: int, seq_len: int, device: str
) -> None:
    """Quantize MODEL to a llama.cpp type such as Q3_K_M, and save its dequantized weights."""
    model_directory = resolve_model(model)
    fp_model = load_model(model_directory, torch.float32, "cpu")
    if fp_model.config.model_type != "gpt2":
        raise OmniQuantError(f"{model} is not a GPT-2 model; pass --model openai-community/gpt2.")
    tokenizer = load_tokenizer(model_directory)
    input_ids = calibration_windows(data, tokenizer, samples, seq_len, seed=0)
    with tempfile.TemporaryDirectory() as directory:
        fp_file, text_file, matrix_file, quantized_file = (
            Path(directory, name) for name in ("fp.gguf", "text", "matrix.gguf", "quantized.gguf")
        )
        write_gguf(fp_file, fp_model, tokenizer)
        text_file.write_text(str(tokenizer.decode(input_ids.flatten())), encoding="utf-8")
        argv = ["llama-imatrix", "-m", fp_file, "-f", text_file, "-o", matrix_file, "-c", seq_len]
        argv += ["--threads", 1, "--gpu-layers", 0 if device == "cpu" else "all"]
        subprocess.run(list(map(str, argv)), check=True)
        argv = ["llama-quantize", "--imatrix", matrix_file, fp_file, quantized_file, type_name, 1]
        subprocess.run(list(map(str, argv)), check=True)
        weight_bytes = load_dequantized(quantized_file, fp_model)
    fp_model.save_pretrained(output)
    tokenizer.save_pretrained(output)
    (output / WEIGHT_BYTES_FILE).write_text(str(weight_bytes))


if __name__ == "__main__":
    typer.run(main)
