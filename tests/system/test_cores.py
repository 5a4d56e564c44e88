import json
import subprocess
import sys

import pytest

from tests.launching import environment

RANK = """
import joblib, json
from neurocl.system.cores import threads_per_rank
joblib.cpu_count = lambda: 32
print(json.dumps([threads_per_rank(4, launched) for launched in (True, False)]))
"""
# As Accelerate and torchrun do.
LAUNCHER = f"""
import os, subprocess, sys
os.environ.setdefault("OMP_NUM_THREADS", "1")
subprocess.run([sys.executable, "-c", {RANK!r}], check=True)
"""


@pytest.mark.parametrize(
    ("variables", "options", "threads"),
    [
        ({}, [], [8, 1]),
        ({"SLURM_CPUS_PER_TASK": "12"}, [], [3, 1]),
        ({"OMP_NUM_THREADS": "1"}, [], [1, 1]),
        ({"OMP_NUM_THREADS": "2"}, [], [2, 2]),
        ({}, ["--num_cpu_threads_per_process=1"], [1, 1]),
    ],
)
def test_a_launchers_one_thread_is_not_the_users_wish(variables, options, threads):
    unset = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"}
    output = subprocess.check_output([sys.executable, "-c", LAUNCHER, *options], env=unset | variables)
    assert json.loads(output) == threads
