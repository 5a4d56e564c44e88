"""Training's start-up and step time on the stores that prepare_scale.py leaves, imports aside.

python scripts/benchmarks/training_scale.py FOLDER/scale_2000 FOLDER/scale_20000
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack

from timing import seconds

from neurocl.config.recipe import read_arguments
from neurocl.training.run import build_loop


def measure(store: str) -> str:
    with tempfile.TemporaryDirectory() as run, ExitStack() as stack:
        began = time.perf_counter()
        loop = build_loop(read_arguments(["pretrain-cpu", f"data.store={store}", f"run.dir={run}"]), stack)
        for hook in loop.hooks:
            hook.start(loop.progress)
        loop.step()
        start_up = time.perf_counter() - began
        step = statistics.median(seconds(loop.step) for _ in range(30))
        return f"{len(loop.task.store)} scans: first step done after {start_up:.2f} s, then {1000 * step:.0f} ms a step"


if __name__ == "__main__":
    measure(sys.argv[1])  # Pays for the imports.
    print(*map(measure, sys.argv[1:]), sep="\n")
