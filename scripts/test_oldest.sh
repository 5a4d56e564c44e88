#!/usr/bin/env bash
# Installs constraints/oldest.txt into an environment of its own, then runs the quick tests and those that compare
# DDP and ZeRO with one process. Arguments go to pytest. setup.sh lists the variables that choose Python and torch.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
NEUROCL_VENV=${NEUROCL_VENV:-.venv-oldest} set_up dev constraints/oldest.txt
python - <<'END'
import sys
from importlib.metadata import version

print("Python", sys.version.split()[0])
for line in open("constraints/oldest.txt"):
    if "==" in line:
        name, oldest = line.strip().split("==")
        print(name, version(name))
        if not version(name).startswith(oldest):
            sys.exit(f"error: the oldest {name} is {oldest}. Unset NEUROCL_TORCH, or give it that version.")
END
status=0
pytest -m "not slow" "$@" || status=$?
pytest tests/engine/test_same_update.py tests/engine/test_zero.py "$@" || status=$?
exit $status
