"""On PYTHONPATH, this makes a job run into its limit whether the machine is fast, slow or busy.

Once start-up is over, rank 0 cuts the job's real limit to the next whole minute that leaves some time to train,
and asks Slurm for the end again. Then each step takes a second.
The requeued job gets its full limit back, and is left alone.
"""

import math
import os
import subprocess
import sys
import time


def set_limit(minutes):
    subprocess.run(["scontrol", "update", f"JobId={os.environ['SLURM_JOB_ID']}", f"TimeLimit={minutes}"], check=True)


if "neurocl.slurm.requeue" in sys.orig_argv:
    set_limit(30)
elif os.environ.get("RANK") == "0" and not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
    from neurocl.hooks.pausing import TimeBudget
    from neurocl.slurm.deadline import allocation_end
    from neurocl.system.process import start_time

    def shorten(budget, progress):
        set_limit(math.ceil((time.time() - start_time() + 30) / 60))
        budget._deadline = allocation_end()

    def dawdle(budget, *arguments, after_step=TimeBudget.after_step):
        after_step(budget, *arguments)
        time.sleep(1)

    TimeBudget.start, TimeBudget.after_step = shorten, dawdle
