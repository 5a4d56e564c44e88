#!/usr/bin/env bash
# Sets everything up, then runs the demo. Arguments go to `neurocl demo`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
set_up deepspeed
neurocl demo "$@"
