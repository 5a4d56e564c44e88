#!/usr/bin/env bash
# Sets everything up, then runs the checks and the tests. With --quick, only tests that launch no process.
# Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
set_up dev
if [ "${1:-}" = --quick ]; then
    exec pytest -n 2 --dist loadfile -m "not slow" "${@:2}"
fi
ruff check .
ruff format --check .
mypy
lint-imports
pytest -n 2 --dist loadfile "$@"
