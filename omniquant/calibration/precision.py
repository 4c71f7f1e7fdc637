"""The floating-point precision in which calibration computes."""

import torch


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype for matmuls: bfloat16 if ``device`` supports it natively, else float32.

    Emulated bfloat16 is many times slower than float32.
    """
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32
