"""Block-wise post-training quantization.

``quantize.py`` is the entry point, and ``pipeline.py`` is the calibration loop. The two methods of
the OmniQuant paper are ``algorithms/lwc.py`` (learnable weight clipping, LWC) and
``algorithms/let.py`` (learnable equivalent transformation, LET).

Terms used throughout the package:

- A *sample* is one sequence of ``seq_len`` calibration tokens. *Generated* samples come from the
  model itself.
- ``fp_`` marks the full-precision model and its tensors.
- ``qweight`` holds integer weights, and ``qparams`` their scales and zero-points.
- A *smoothing site* (``SmoothingSite``) is a smoothing layer and the linear layers that it feeds.
- A *stage* is one algorithm applied to one block. The manifest records each stage's loss.
"""
