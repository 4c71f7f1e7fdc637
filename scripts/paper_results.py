"""A selection of the results in the OmniQuant paper (arXiv 2308.13137)."""

FULL_PRECISION = ("fp16", "")

# By model, then by scheme and recipe: WikiText-2 perplexity at a context of 2048.
PERPLEXITY: dict[str, dict[tuple[str, str], float]] = {
    "llama-7b": {
        FULL_PRECISION: 5.68,
        ("w3g128", "gptq"): 6.55,
        ("w3g128", "paper"): 6.15,
        ("w6a6", "smoothquant"): 6.03,
        ("w6a6", "paper"): 5.96,
        ("w4a4", "smoothquant"): 25.25,
        ("w4a4", "paper"): 11.26,
    },
    "llama-13b": {
        FULL_PRECISION: 5.09,
        ("w2", "rtn"): 68000,
        ("w2", "gptq"): 5500,
        ("w2", "paper"): 13.21,
        ("w2g128", "gptq"): 15.60,
        ("w2g128", "paper"): 7.93,
        ("w2g64", "gptq"): 10.06,
        ("w2g64", "paper"): 7.34,
        ("w3", "gptq"): 6.76,
        ("w3", "paper"): 5.68,
        ("w3g128", "gptq"): 5.62,
        ("w3g128", "paper"): 5.44,
        ("w4", "gptq"): 5.40,
        ("w4", "paper"): 5.21,
        ("w4g128", "gptq"): 5.20,
        ("w4g128", "paper"): 5.17,
        ("w4a4", "smoothquant"): 40.05,
        ("w4a4", "paper"): 10.87,
    },
    "llama-2-7b": {
        FULL_PRECISION: 5.47,
        ("w2g128", "rtn"): 4200,
        ("w2g128", "gptq"): 36.77,
        ("w2g128", "paper"): 11.06,
        ("w2g64", "rtn"): 432,
        ("w2g64", "gptq"): 20.85,
        ("w2g64", "paper"): 9.62,
        ("w3g128", "rtn"): 6.66,
        ("w3g128", "gptq"): 6.29,
        ("w3g128", "paper"): 6.03,
        ("w4g128", "rtn"): 5.72,
        ("w4g128", "gptq"): 5.61,
        ("w4g128", "paper"): 5.58,
        ("w4a4", "paper"): 14.26,
    },
    "opt-125m": {
        FULL_PRECISION: 27.65,
        ("w2g128", "paper"): 75.43,
        ("w2g64", "paper"): 62.56,
        ("w3", "paper"): 35.66,
        ("w3g128", "paper"): 32.25,
        ("w4", "paper"): 29.45,
        ("w4g128", "paper"): 28.86,
    },
}

# By model, scheme and recipe, then by task: accuracy in percent. The task "paper" is the mean of
# the paper's six tasks. The paper does not name its metric. Its full-precision figures match the
# harness's acc_norm where a task has one: for LLaMA-7B on HellaSwag, acc is 56 and acc_norm 73.
ACCURACY: dict[str, dict[tuple[str, str], dict[str, float]]] = {
    "llama-7b": {
        FULL_PRECISION: {"piqa": 77.47, "boolq": 73.08, "hellaswag": 73.00, "paper": 64.09},
        ("w6a6", "smoothquant"): {"paper": 62.81},
        ("w6a6", "paper"): {"paper": 63.17},
        ("w4a4", "smoothquant"): {"paper": 38.41},
        ("w4a4", "paper"): {"piqa": 66.15, "boolq": 63.51, "hellaswag": 56.44, "paper": 52.65},
    },
    "llama-13b": {
        ("w4a4", "smoothquant"): {"paper": 49.36},
        ("w4a4", "paper"): {"paper": 54.37},
    },
}
