#!/usr/bin/env bash
# Installs, lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
prepare_environment tvm,cuda,tasks,dev

ruff check .
ruff format --check .
mypy
lint-imports
# Two test processes share the cores, so idle kernel threads must sleep rather than spin.
OMP_NUM_THREADS=1 TVM_NUM_THREADS=2 TVM_THREAD_POOL_SPIN_COUNT=0 \
    pytest --numprocesses 2 --dist loadfile "$@"
