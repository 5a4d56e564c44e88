#!/usr/bin/env bash
# On a machine with GPUs: tests the CUDA paths, then runs the benchmark. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
set_up dev
python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no GPU on this machine.")'
pytest -m gpu
python scripts/benchmarks/run.py --json benchmark.json "$@"
