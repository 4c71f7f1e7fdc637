from tests.mlc_plugin.general_cases import Case

CASES = {"gemma4-small": Case(), "gemma4-moe": Case(), "gemma4-unified": Case("w3g32_bf16")}
