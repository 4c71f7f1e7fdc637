"""The families of ``mlc_plugin/corrections/hybrid.py``."""

from tests.mlc_plugin.general_cases import Case

CASES = {
    "qwen3.5": Case(),
    "qwen3.5-yarn-bias-tied": Case("w4g32_bf16"),
    "lfm2": Case("w3g32"),
    "lfm3": Case(),
    "lfm3-no-gate-pre-norm": Case("w3g32_h16"),
}
