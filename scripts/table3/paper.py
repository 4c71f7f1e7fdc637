"""Table 3 of the OmniQuant paper: MLC-LLM on one A100-80G, generating 512 tokens."""

from typing import NamedTuple

GPU_NAME = "A100-80G"
GENERATED_TOKENS = 512
SCHEMES = ("fp16", "w4g128", "w3g128", "w2g128")
GIB = 2**30


class PublishedResult(NamedTuple):
    """One cell of the table. The field names are keys of table3.json."""

    weight_gib: float
    running_gib: float
    decode_tok_s: float


_ROWS: dict[str, list[tuple[float, float, float] | None]] = {
    "llama-7b": [(12.6, 14.4, 69.2), (3.8, 5.7, 134.2), (3.2, 5.1, 83.4), (2.2, 4.1, 83.9)],
    "llama-13b": [(24.3, 27.1, 52.5), (7.0, 10.0, 91.3), (5.8, 8.7, 57.6), (4.0, 7.5, 92.6)],
    "llama-30b": [(60.6, 66.1, 23.9), (16.7, 21.7, 43.6), (13.7, 18.7, 29.0), (9.2, 14.1, 36.7)],
    "llama-65b": [None, (33.0, 41.0, 24.3), (27.0, 35.1, 15.2), (18.0, 25.6, 24.8)],
}
RESULTS = {
    (shape, scheme): PublishedResult(*cell)
    for shape, row in _ROWS.items()
    for scheme, cell in zip(SCHEMES, row, strict=True)
    if cell is not None
}
"""By shape and scheme. 65B in FP16 did not fit the GPU's memory."""
SHAPES = tuple(_ROWS)
