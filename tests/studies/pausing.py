import os

from neurocl.extend import Hook, Request


class OutOfTimeOnce(Hook):
    """In the last element of an array, whose job ID is also that of the whole array."""

    def request(self, progress):
        is_last = os.environ["SLURM_JOB_ID"] == os.environ["SLURM_ARRAY_JOB_ID"]
        is_due = is_last and progress.step == 1 and not int(os.environ.get("SLURM_RESTART_COUNT", 0))
        return Request.OUT_OF_TIME if is_due else Request.NONE
