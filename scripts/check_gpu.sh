#!/usr/bin/env bash
# Proves a machine with GPUs, in the Python environment that is there: it installs nothing and needs no network.
# That is $PYTHON, or else the project's .venv if no other environment is active, or else python3. See --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=python3
[ -n "${VIRTUAL_ENV:-}${CONDA_PREFIX:-}" ] || [ ! -x "$root/.venv/bin/python" ] || python=$root/.venv/bin/python
export PYTHONPATH=$root:$root/scripts:$root/scripts/benchmarks${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
exec "${PYTHON:-$python}" -m gpu_check "$@"
