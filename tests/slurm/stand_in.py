"""Takes Python's place in a batch script, to try the script without the cost of training.

In a run's first job it trains until it gets SIGTERM or a stop file, and then takes a while to save. Later it finishes.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

if sys.argv[2] == "neurocl.slurm.requeue":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

run, signals = Path(sys.argv[-1]).parent, []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
first_step = json.loads((run / "status.json").read_text())["step"] if (run / "status.json").exists() else 0
node = os.environ.get("SLURM_NODEID", "0")
(run / f"started-{node}.json").write_text(json.dumps(sys.argv))
while not (first_step or signals or (run / "STOP").exists()):
    time.sleep(0.1)
time.sleep(2)
if node == "0":
    state, reason = ("finished", None) if first_step else ("paused", "signal" if signals else "stop file")
    status = {"state": state, "reason": reason, "step": first_step + 1, "first_step": first_step, "time": time.time()}
    (run / "status.json").write_text(json.dumps(status | {"slurm_job": os.environ["SLURM_JOB_ID"]}))
    (run / "STOP").unlink(missing_ok=True)
