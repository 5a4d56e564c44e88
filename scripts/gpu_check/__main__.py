"""Run the stages, each in a process of its own, and write results.json, table.txt and a log for each."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from gpu_check.processes import kill_with_children, python_on
from gpu_check.stages import STAGES

STAGE_SECONDS = 450
REHEARSAL_RANKS = 2
MOST_RANKS = 8


def read_options() -> argparse.Namespace:
    listing = "stages:\n" + "\n".join(f"  {name:<11}{stage.about}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        "check_gpu.sh", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="all by default")
    parser.add_argument("--rehearse", action="store_true", help="at toy size on the CPU; proves only the script")
    parser.add_argument("--out", type=Path, help="gpu-check, or gpu-rehearsal; results of other stages there stay")
    parser.add_argument("--scans", type=Path, help="4 or more scans to time on; synthetic ones by default")
    parser.add_argument("--limit", type=float, default=STAGE_SECONDS, help="seconds that a stage may take")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is called {unknown[0]}. Choose from: {', '.join(STAGES)}")
    if options.scans and not options.scans.exists():
        parser.error(f"--scans {options.scans} does not exist")
    options.out = options.out or Path("gpu-rehearsal" if options.rehearse else "gpu-check")
    return options


def count_ranks(rehearsal: bool) -> int:
    if rehearsal:
        return REHEARSAL_RANKS
    asking = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(asking, capture_output=True, text=True).stdout.strip()
    # With no GPU, or no torch, each stage then says what is wrong.
    return min(max(int(answer), 1), MOST_RANKS) if answer.isdigit() else 1


def run_stage(name: str, options: argparse.Namespace, ranks: int, scratch: Path) -> dict[str, Any]:
    log, rows_file, began = options.out / f"{name}.log", scratch / f"{name}.jsonl", time.time()
    rows_file.touch()
    scans = options.scans and str(options.scans.absolute())
    given = {"stage": name, "rehearsal": options.rehearse, "ranks": ranks, "scratch": str(scratch), "scans": scans}
    command = [*python_on(ranks if STAGES[name].on_all_gpus else 1), "-m", "gpu_check.check", json.dumps(given)]
    variables = dict(os.environ)
    if options.rehearse:
        variables = {k: v for k, v in variables.items() if not k.startswith("SLURM_")} | {"CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=variables)
        try:
            code = process.wait(options.limit)
            error = f"exit status {code}; see {log}" if code else None
        except psutil.TimeoutExpired:
            error = f"stopped after {options.limit:g} s; see {log}"
        finally:
            kill_with_children(process)
    rows = [json.loads(line) for line in rows_file.read_text().splitlines()]
    if error or not rows:
        rows.append({"name": "stage", "verdict": "FAILED", "error": error or "it reported nothing"})
    verdicts = {row["verdict"] for row in rows}
    return {
        "verdict": next(verdict for verdict in ("FAILED", "passed", "measured", "skipped") if verdict in verdicts),
        "began": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(began)),
        "seconds": round(time.time() - began),
        "rows": rows,
    }


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def table_of(name: str, result: dict[str, Any]) -> str:
    lines = [f"{name:<34}{result['verdict']:<10}{result['seconds']} s"]
    for row in result["rows"]:
        figures = {key: value for key, value in row.items() if key not in ("name", "verdict")}
        cells = (f"{key} {_short(value)}" for key, value in figures.items())
        lines.append(f"  {row['name']:<31} {row['verdict']:<10}{', '.join(cells)}")
    return "\n".join(lines) + "\n"


def main() -> None:
    options = read_options()
    options.out.mkdir(parents=True, exist_ok=True)
    file, results = options.out / "results.json", {"rehearsal": options.rehearse, "stages": {}}
    if file.exists() and (results := json.loads(file.read_text()))["rehearsal"] != options.rehearse:
        sys.exit(f"error: {file} would mix a rehearsal with a real check. Choose another --out.")
    heading = "A rehearsal at toy size on the CPU. Its figures say nothing about a GPU.\n" * options.rehearse
    print(heading, end="")
    chosen, ranks, done = options.stages or list(STAGES), count_ranks(options.rehearse), results["stages"]
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen:
            done[name] = run_stage(name, options, ranks, Path(scratch)) | {"host": platform.node()}
            print(table_of(name, done[name]), end="")
            file.write_text(json.dumps(results, indent=1) + "\n")
            tables = (table_of(each, done[each]) for each in STAGES if each in done)
            (options.out / "table.txt").write_text(heading + "".join(tables))
    failed = [name for name in chosen if done[name]["verdict"] == "FAILED"]
    print(f"Wrote {file} and table.txt beside it.")
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


main()
