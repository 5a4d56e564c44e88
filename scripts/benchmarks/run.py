"""Time neurocl and its peers in turn on real scans. docs/results.md explains the rows.

python scripts/benchmarks/run.py --json FILE [--data FOLDER] [--only PART...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import torch
import workloads as w
from timing import seconds, spread

from neurocl.data.prepare.pipeline import prepare

HERE = Path(__file__).parent
GPUS = torch.cuda.device_count()
PRECISION = "bf16" if GPUS and torch.cuda.get_device_capability()[0] >= 8 else "fp32"
# A GPU's first calls tune kernels and fill the peer's queue of batches.
GPU_WARM_UP, REPEATS = 60, 10 if GPUS else 1

_work: Callable[[], object]


def _confine() -> None:
    if not GPUS:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _call(name: str, *arguments: object) -> object:
    module, function = name.split(".")
    return getattr(import_module(module), function)(*arguments)


def _set_up(warm_up: int, name: str, *arguments: object) -> None:
    global _work
    _work = _call(name, *arguments)
    for _ in range(warm_up):
        _work()


def _time_work() -> float:
    return seconds(lambda: [_work() for _ in range(REPEATS)]) / REPEATS


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _confine)


def alone(name: str, *arguments: object) -> object:
    with _process() as process:
        return process.submit(_call, name, *arguments).result()


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self.folder, self.results, self._processes = folder, {"details": {}}, [_process() for _ in range(3)]

    def in_turn(self, work: w.Workload, contenders: dict[str, tuple]) -> dict[str, list[float]]:
        """Views per second in each round. Each contender has a process, and only one runs at a time."""
        processes = dict(zip(contenders, self._processes, strict=False))
        for name, process in processes.items():
            process.submit(_set_up, GPU_WARM_UP if GPUS else work.warm_up, *contenders[name]).result()
        rounds = [
            {name: work.views / process.submit(_time_work).result() for name, process in processes.items()}
            for _ in range(work.rounds)
        ]
        return {name: [rates[name] for rates in rounds] for name in contenders}

    def compare(self, key: str, ours: list[float], theirs: list[float]) -> None:
        ratio = spread([own / other for own, other in zip(ours, theirs, strict=True)])
        self.results[key] = ratio["median"]
        self.note(key, {"ratio": ratio, "views_per_second": spread(ours), "peer_views_per_second": spread(theirs)})

    def note(self, key: str, figures: object) -> None:
        self.results["details"][key] = figures
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(key, json.dumps(rounded), flush=True)

    def launch(self, ranks: int, *calls: str) -> dict:
        out = self.folder / "launch.json"
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        script = [HERE / "scale.py", out, self.folder, PRECISION, *calls]
        subprocess.run([*command, f"--nproc-per-node={ranks}", *script], check=True)
        return json.loads(out.read_text())

    def augment(self) -> None:
        names = {"ours": "ours.neurocl", "monai": "peer.monai", "torchio": "peer.torchio"}
        rates = self.in_turn(w.AUGMENT, {k: (f"{v}_augmentation", w.AUGMENT, self.folder) for k, v in names.items()})
        self.compare("augment_vs_monai", rates["ours"], rates["monai"])
        self.compare("augment_vs_torchio", rates["ours"], rates["torchio"])

    def steps(self, name: str) -> None:
        work, rest = w.STEPS[name], (self.folder, PRECISION)
        contenders = {"ours": ("ours.neurocl_step", work, *rest), "monai": ("peer.monai_step", work, *rest)}
        if work.skip_background:
            contenders["all"] = ("ours.neurocl_step", replace(work, skip_background=False), *rest)
        rates = self.in_turn(work, contenders)
        self.compare(f"{name}_vs_monai", rates["ours"], rates["monai"])
        if work.skip_background:
            self.compare(f"{name}_all_patches_vs_monai", rates["all"], rates["monai"])
            ours = self._processes[0]
            operations = ours.submit(_call, "scale.vit_operations", work, self.folder).result()
            peak = ours.submit(_call, "scale.matmul_rate", PRECISION).result()
            achieved = operations * spread(rates["ours"])["median"]
            self.note(f"{name}_matmul", {"peak_flops": peak, "achieved_flops": achieved, "share": achieved / peak})

    def ranks(self) -> None:
        if GPUS == 1:
            return self.note("two_ranks_vs_one", "needs two GPUs")
        one, two = (self.launch(ranks, "large_loss", "step_rate") for ranks in (1, 2))
        self.results["two_ranks_vs_one"] = ratio = two["step_rate"]["median"] / one["step_rate"]["median"]
        self.note("two_ranks_vs_one", {"ratio": ratio, "one": one["step_rate"], "two": two["step_rate"]})
        self.note("loss_8192", [one["large_loss"], two["large_loss"]])

    def sharding(self) -> None:
        stages = self.launch(1 if GPUS == 1 else 2, *(f"state_bytes:{stage}" for stage in range(4)))
        for name, figures in zip(("ddp", "zero1", "zero2", "zero3"), stages.values(), strict=True):
            self.note(f"vit_b_bytes_{name}", figures)

    def caching(self) -> None:
        small = alone("scale.cached_step", self.folder, PRECISION, 16, 3)
        large = alone("scale.cached_step", self.folder, PRECISION, 256, 3 if GPUS else 1)
        # Before and after, since a shared machine's speed drifts.
        small["seconds_per_view"] += alone("scale.cached_step", self.folder, PRECISION, 16, 3)["seconds_per_view"]
        for figures in (small, large):
            figures["seconds_per_view"] = spread(figures["seconds_per_view"])
        self.results["cached_memory_ratio"] = large["peak_bytes"] / small["peak_bytes"]
        self.results["cached_time_ratio"] = large["seconds_per_view"]["median"] / small["seconds_per_view"]["median"]
        self.note("caching", {"16_views": small, "256_views": large})

    def costs(self) -> None:
        for name in ("loop_overhead", "checkpoint_time"):
            self.note(name, self._processes[0].submit(_call, f"scale.{name}", self.folder, PRECISION).result())


def main() -> None:
    parts = ["augment", *w.STEPS, "costs", "caching", "ranks", "sharding"]
    default_data = os.environ.get("NEUROCL_TEST_DATA", HERE.parents[2] / "shared" / "data")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=default_data, help="holds ixi_2mm/t1 and mslesseg_mni_1mm")
    parser.add_argument("--scans", type=Path, help="your own skull-stripped T1s, at least 16, instead of --data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, began = parser.parse_args(), time.time()
    if not options.scans and not options.data.is_dir():
        parser.error(f"no scans at {options.data}; give --data or --scans")
    if not GPUS:
        os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        for name, (source, spacing, shape) in w.STORES.items():
            prepare([options.scans or options.data / source], Path(folder) / name, spacing=spacing, shape=shape)
        benchmark = Benchmark(Path(folder))
        machine = {"device": torch.cuda.get_device_name() if GPUS else "cpu, one core each", "precision": PRECISION}
        benchmark.note("machine", machine | {name: version(name) for name in ("torch", "monai", "torchio")})
        for part in options.only:
            benchmark.steps(part) if part in w.STEPS else getattr(benchmark, part)()
            benchmark.results["minutes"] = (time.time() - began) / 60
            options.json.write_text(json.dumps(benchmark.results, indent=1) + "\n")
    print(json.dumps({key: value for key, value in benchmark.results.items() if key != "details"}, indent=1))


if __name__ == "__main__":
    main()
