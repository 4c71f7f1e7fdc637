"""Converts GPT-2 to an equivalent OPT model, to test OPT with trained weights and real outliers."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor
from transformers import OPTConfig, OPTForCausalLM

from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_config, resolve_model
from omniquant.models.loading import load_model, load_tokenizer
from omniquant.utils.atomic import write_directory_atomically
from scripts.cli import run_command

# OPT's names for GPT-2's modules in a block. GPT-2 fuses the q, k and v projections.
_OPT_MODULE_NAMES = {
    "ln_1": ["self_attn_layer_norm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.c_proj": ["self_attn.out_proj"],
    "ln_2": ["final_layer_norm"],
    "mlp.c_fc": ["fc1"],
    "mlp.c_proj": ["fc2"],
}
# Fields of GPT-2's config for which OPT supports only this value.
_REQUIRED_CONFIG = {
    "model_type": "gpt2",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_POSITION_OFFSET = 2


def convert_to_opt(model: str | Path, output: Path) -> None:
    """Writes the GPT-2 ``model`` as an OPT model into the new or empty directory ``output``."""
    fields = read_config(model)
    for name, value in _REQUIRED_CONFIG.items():
        if fields.get(name, value) != value:
            raise OmniQuantError(f"{model} has {name} {fields[name]!r}; OPT needs {value!r}.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise OmniQuantError(f"{output} is not an empty directory; pass a new one.")
    model_directory = resolve_model(model)
    tokenizer = load_tokenizer(model_directory)
    gpt2 = load_model(model_directory, torch.float32, "cpu")
    gpt2_config = gpt2.config
    config = OPTConfig(
        vocab_size=gpt2_config.vocab_size,
        hidden_size=gpt2_config.n_embd,
        ffn_dim=gpt2_config.n_inner or 4 * gpt2_config.n_embd,
        num_hidden_layers=gpt2_config.n_layer,
        num_attention_heads=gpt2_config.n_head,
        max_position_embeddings=gpt2_config.n_positions,
        activation_function=gpt2_config.activation_function,
        bos_token_id=gpt2_config.bos_token_id,
        eos_token_id=gpt2_config.eos_token_id,
        pad_token_id=None,
    )
    with torch.device("meta"):
        opt = OPTForCausalLM(config)
    weights = _convert_state_dict(gpt2.base_model.state_dict(), gpt2_config.n_layer)
    opt.model.decoder.load_state_dict(weights, assign=True)
    opt.tie_weights()
    with write_directory_atomically(output, replace=True) as temporary_directory:
        opt.save_pretrained(temporary_directory)
        tokenizer.save_pretrained(temporary_directory)


def _convert_state_dict(gpt2: dict[str, Tensor], block_count: int) -> dict[str, Tensor]:
    opt = {
        "embed_tokens.weight": gpt2["wte.weight"],
        "embed_positions.weight": torch.constant_pad_nd(
            gpt2["wpe.weight"], (0, 0, _POSITION_OFFSET, 0)
        ),
    }
    for kind in ("weight", "bias"):
        opt[f"final_layer_norm.{kind}"] = gpt2[f"ln_f.{kind}"]
        for index in range(block_count):
            for gpt2_name, names in _OPT_MODULE_NAMES.items():
                # GPT-2's matrices are [in_features, out_features].
                segments = gpt2[f"h.{index}.{gpt2_name}.{kind}"].t().chunk(len(names))
                for name, segment in zip(names, segments, strict=True):
                    copy = segment.clone(memory_format=torch.contiguous_format)
                    opt[f"layers.{index}.{name}.{kind}"] = copy
    return opt


def main(
    output: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    model: Annotated[str, typer.Option(help="A path or a hub name.")] = "openai-community/gpt2",
) -> None:
    """Convert GPT-2 to an equivalent OPT model."""
    convert_to_opt(model, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    run_command(main)
