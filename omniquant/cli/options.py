"""Arguments and options that several commands share."""

from collections.abc import Mapping
from typing import Annotated

import typer

from omniquant.calibration.recipes import RECIPE_DESCRIPTIONS, SETTING_DESCRIPTIONS

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
EvaluatedModel = Annotated[
    str,
    typer.Argument(
        help="A checkpoint, a full-precision model, or the output directory of "
        "`omniquant compile` or `mlc_llm convert_weight`."
    ),
]
Backend = Annotated[
    str | None,
    typer.Option(
        help="The backend that runs the model: torch, tvm or mlc.",
        show_default="torch; tvm for a compiled model; mlc for a converted model",
    ),
]
UpstreamScheme = Annotated[
    str | None,
    typer.Option(
        "--quantization",
        "-q",
        help="Convert a full-precision model to an MLC-LLM scheme such as q4f16_1.",
    ),
]
ModelLib = Annotated[
    str | None,
    typer.Option(help="The output of `mlc_llm compile`.", show_default="compiled on demand"),
]
Blockwise = Annotated[
    bool,
    typer.Option("--blockwise", help="Load one block at a time even if the model fits in memory."),
]
EvaluationData = Annotated[
    list[str],
    typer.Option(
        help="Evaluation data: self (text that the model generates), wikitext2, c4, ptb, "
        "a Hub dataset, a file or a directory. May be repeated."
    ),
]
SampleCount = Annotated[
    int | None,
    typer.Option(
        help="Evaluate only the first N samples or conversations.", show_default="all; 16 for self"
    ),
]
SequenceLength = Annotated[
    int | None,
    typer.Option(
        help="Tokens per sample of text, and the limit for a conversation.",
        show_default="2048; 512 for self; whole conversations",
    ),
]

GpuMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="The serving GPU's memory, such as 8GiB or 8000MB."),
]
MaxBatch = Annotated[
    int | None,
    typer.Option(
        help="Number of concurrent requests, each with a whole context.", show_default="one user"
    ),
]

MaxSize = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="With -q mixed, the largest size of the served weights, such as 3.2GiB.",
    ),
]
CalibrationData = Annotated[
    list[str] | None,
    typer.Option(
        help="Calibration data: self (text that the model generates), wikitext2, c4, ptb, a Hub "
        "dataset, a file or a directory. Repeat it to mix sources equally.",
        show_default="self",
    ),
]
CalibrationSampleCount = Annotated[
    int | None, typer.Option(help="Number of calibration samples.", show_default="the recipe's")
]
CalibrationSequenceLength = Annotated[
    int | None,
    typer.Option(help="Number of tokens per calibration sample.", show_default="the recipe's"),
]
RecipeName = Annotated[str, typer.Option(help="One of the recipes below.")]
SettingAssignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="NAME=VALUE", help="Override one of the settings below. Repeatable."
    ),
]
CalibrationSeed = Annotated[
    int, typer.Option(help="Random seed for sample selection and training order.")
]
HostMemory = Annotated[
    float | None,
    typer.Option(help="Host memory budget of calibration, in GiB.", show_default="the free memory"),
]

_SCHEME_DESCRIPTIONS = {
    "w4g128, w3g128, w2g64": "2, 3, 4, 6 or 8 bits; a scale per 32, 64, 128, 256 or 512 weights.",
    "w4, w3, w2": "A scale for each output channel.",
    "mixed": "A width and a group size for each matrix, within --max-size.",
    "w3g128_bf16": "bfloat16 activations, for models that overflow float16.",
    "w3g128_h16": "The embedding and the LM head stay in 16 bits.",
    "w3g128_sym": "Symmetric quantization.",
    "w5, w7, w4a4, w6a6": "Simulated only: for eval in PyTorch, not for chat or deploy.",
}
_PIN_DESCRIPTIONS = {"LAYER": "With -q mixed, pins layers: lm_head=w6g64, or 'layers.0.*=4'."}


def _format_section(title: str, descriptions: Mapping[str, str]) -> str:
    width = max(map(len, descriptions))
    rows = (f"  {name:<{width}}  {description}" for name, description in descriptions.items())
    return "\n".join(["\b", title, *rows])  # \b keeps the help formatter from rewrapping it.


CALIBRATION_EPILOG = "\n\n".join(
    [
        _format_section("Schemes (-q):", _SCHEME_DESCRIPTIONS),
        _format_section("Recipes (--recipe):", RECIPE_DESCRIPTIONS),
        _format_section("Settings (--set):", SETTING_DESCRIPTIONS | _PIN_DESCRIPTIONS),
        "LET is the learnable equivalent transformation, and LWC is learnable weight clipping.",
    ]
)
"""The end of the help of the commands that calibrate."""
