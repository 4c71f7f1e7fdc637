"""Runs the AutoRound baseline on the same samples as OmniQuant's recipes. Needs `auto-round`."""

from pathlib import Path

import torch
import typer

from omniquant.models.hub import resolve_model
from omniquant.models.loading import load_model, load_tokenizer
from omniquant.scheme import Scheme
from omniquant.text import calibration_windows

_STEP_COUNT, _BATCH_SIZE = 200, 8


def main(
    model: str, scheme_name: str, output: Path, data: str, samples: int, seq_len: int, device: str
) -> None:
    """Quantize MODEL with SignRoundV2 and QAD on the text DATA, and save dequantized weights."""
    from auto_round import AutoRound, SignRoundV2Config
    from auto_round.algorithms.quantization.qad.config import QADConfig

    model_directory, scheme = resolve_model(model), Scheme.parse(scheme_name)
    tokenizer = load_tokenizer(model_directory)
    input_ids = calibration_windows(data, tokenizer, samples, seq_len, seed=0)
    quantized, _ = AutoRound(
        load_model(model_directory, torch.bfloat16, "cpu"),
        tokenizer,
        bits=scheme.bits,
        group_size=scheme.group_size or -1,
        sym=scheme.symmetric,
        dataset=list(input_ids.split(1)),
        nsamples=samples,
        seqlen=seq_len,
        alg_configs=[
            SignRoundV2Config(iters=_STEP_COUNT),
            QADConfig(
                qad_iters=_STEP_COUNT,
                qad_lora_rank=64,
                qad_optimizer="signround",
                loss="tk",
                topk=32,
                gradient_checkpointing=False,  # It saves memory, and costs time.
            ),
        ],
        batch_size=_BATCH_SIZE,
        device_map=device,
        enable_torch_compile=False,
    ).quantize()
    quantized.save_pretrained(output)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    typer.run(main)
