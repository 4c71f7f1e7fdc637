#!/usr/bin/env bash
# Installs, calibrates a small real model to 3 bits, compiles it, and asks it a question.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh

extras=tvm
if nvidia-smi >/dev/null 2>&1; then
    extras=tvm,cuda
fi
prepare_environment "$extras"

checkpoint=out/smollm2-135m-w3g128
if [ ! -f "$checkpoint/omniquant.json" ]; then
    omniquant quantize HuggingFaceTB/SmolLM2-135M-Instruct -q w3g128 -o "$checkpoint" \
        --recipe fast --seq-len 256
fi
omniquant chat "$checkpoint" --prompt "What is the capital of France?" --temperature 0 --max-tokens 64
echo "To continue, run: .venv/bin/omniquant chat $checkpoint" >&2
