"""`neurocl verify`: a line for each damaged file, with the remedy. It changes nothing."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from neurocl.data.store.index import INDEX, SHARDS, NewerFormat, checksum, is_store, read_index
from neurocl.errors import NeuroclError, counted, some
from neurocl.storage.checkpoint import Checkpoint, list_checkpoints
from neurocl.storage.checksums import is_intact, mismatch
from neurocl.storage.history import LOG_FILE, parsed
from neurocl.storage.ownership import RECEIPTS, is_run, receipts
from neurocl.storage.status import STATUS_FILE, read_status
from neurocl.studies.plan import PLAN_FILE, SCORED_FILE, read_plan
from neurocl.system.progress import track

log = logging.getLogger(__name__)

_PREPARE_AGAIN = "Run the same `neurocl prepare` with --verify; it needs the sources of the damaged scans."


def _seal(file: Path, remedy: str) -> Iterator[str]:
    try:
        if not is_intact(dict(json.loads(file.read_bytes()))):
            yield f"{file} does not match its checksum. {remedy}"
    except (FileNotFoundError, ValueError, TypeError):
        yield f"{file} is missing or cannot be read. {remedy}"


def _store(path: Path) -> Iterator[str]:
    try:
        index = read_index(path)
    except NewerFormat:
        raise
    except NeuroclError:
        yield f"{path / INDEX} is missing or cannot be read. {_PREPARE_AGAIN}"
        return
    yield from _seal(path / INDEX, _PREPARE_AGAIN)
    for name, shard in index.shards.items():
        voxels, records = (path / SHARDS / f"{name}.{ending}" for ending in ("voxels", "jsonl"))
        if not records.is_file() or checksum(records.read_bytes()) != shard["records"]:
            yield f"{records} is missing, truncated or altered. {_PREPARE_AGAIN}"
        elif not voxels.is_file():
            yield f"{voxels} is missing. {_PREPARE_AGAIN}"
        else:
            lines, damaged = records.read_bytes().split(b"\n"), []
            rows = [
                (line, scan) for (own, line), scan in zip(index.places, index.scans["path"], strict=True) if own == name
            ]
            with voxels.open("rb") as file:
                for line, scan in track(sorted(rows), "scan", len(rows)):
                    file.seek((record := json.loads(lines[line]))["offset"])
                    damaged += [scan] * (checksum(file.read(record["bytes"])) != record["checksum"])
            if damaged or voxels.stat().st_size < shard["bytes"]:
                yield f"{voxels} is damaged in {counted(len(damaged), 'scan')}: {some(damaged)}. {_PREPARE_AGAIN}"
    if not (table := path / "scans.tsv").is_file() or checksum(table.read_bytes()) != index.scans_tsv:
        yield f"{table} is missing or was changed. It is only a copy, which the same `neurocl prepare` writes again."


def _export(path: Path) -> Iterator[str]:
    remedy = "Export the run again, or copy the export anew."
    if problems := [*_seal(path / "config.json", remedy)]:
        yield from problems
    try:
        files = dict(json.loads((path / "config.json").read_bytes())["files"])
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        files = {}
    for name in sorted(files.keys() & {"model.safetensors", "history.jsonl"}):
        if problem := mismatch(path / name, files[name]):
            yield f"{path / name} {problem}. {remedy}"
    if not files and not problems:
        from neurocl.models.saved.loading import open_model

        log.warning("%s has no checksums, so its weights are only read and searched for NaN. Export it anew.", path)
        try:
            open_model(path).weights()
        except NeuroclError as error:
            yield str(error)


def _run(path: Path) -> Iterator[str]:
    checkpoints = list_checkpoints(path)
    damage = {checkpoint: [*checkpoint.damage()] for checkpoint in checkpoints}
    # A run that is going on removes old checkpoints.
    whole = [checkpoint for checkpoint in checkpoints if not damage[checkpoint]]
    remedy = "Restore it from a backup" + (
        f", or remove its folder: the run goes on from {whole[-1].path.name}."
        if whole
        else ", or choose a new run.dir."
    )
    for checkpoint in filter(lambda checkpoint: checkpoint.path.exists(), checkpoints):
        yield from (f"{file} {problem}. {remedy}" for file, problem in damage[checkpoint])
    status = read_status(path)
    if (path / STATUS_FILE).exists() and not status:
        yield f"{path / STATUS_FILE} cannot be read. The same `neurocl train` writes it again."
    if (newest := status.get("checkpoint")) and newest > max(
        (own.path.name for own in list_checkpoints(path)), default=""
    ):
        yield f"{path / 'checkpoints' / newest} is missing. Restore it from a backup, or train those steps again."
    if whole:
        best = whole[-1].state["progress"]["best_step"]
        if best is not None and best not in {checkpoint.step for checkpoint in checkpoints}:
            yield f"{path / 'checkpoints' / f'step-{best:08d}'}, the best, is missing. Restore it, or use the newest."
        content = (path / LOG_FILE).read_bytes() if (path / LOG_FILE).exists() else b""
        steps = {line.get("step") for line in parsed(content) if isinstance(line, dict) and "loss" in line}
        if not steps >= set(range(1, whole[-1].step + 1)) or whole[-1].history.read_bytes() not in content:
            yield f"{path / LOG_FILE} is missing or altered. Restore it to keep the curves; training does not need it."


def _study(path: Path) -> Iterator[str]:
    if problems := [*_seal(path / PLAN_FILE, "Restore it from a backup, or choose a new --out.")]:
        yield from problems
        return
    for trial in read_plan(path).trials():
        folder = trial.folder(path)
        try:
            is_scored = trial.scored(path)
        except NeuroclError as error:
            yield str(error)
            continue
        for run in () if is_scored else filter(is_run, folder.glob("*")):
            if read_status(run).get("state") == "finished" and not list_checkpoints(run):
                yield f"{folder / SCORED_FILE} is missing. Remove its folder, and the study repeats that run."
            else:
                yield from _run(run)
        if is_scored and (folder / "model").is_dir():
            yield from _export(folder / "model")


def _outputs(path: Path) -> Iterator[str]:
    newest = {name: (own["command"], known) for own in receipts(path).values() for name, known in own["files"].items()}
    for name, (command, known) in newest.items():
        is_sealed = command == "export" and name in ("config.json", "model.safetensors", "history.jsonl")
        if not is_sealed and (problem := mismatch(path / name, known)):
            again = "Remove it, and run" if (path / name).exists() else "Run"
            yield f"{path / name} {problem}. Unless that was you: {again.lower()} the same `neurocl {command}` again."


def find_damage(path: Path) -> Iterator[str]:
    is_checkpoint = any((path / name).exists() for name in ("state.json", "manifest.json")) and not is_store(path)
    if is_checkpoint and any(path.glob("weights-*.safetensors")):
        for file, problem in Checkpoint(path).damage():
            yield f"{file} {problem}. Restore it from a backup, or use another checkpoint."
        return
    checks = {
        _store: is_store(path),
        _run: is_run(path),
        _export: any((path / name).exists() for name in ("config.json", "model.safetensors")),
        _study: (path / PLAN_FILE).exists() or any(path.glob("runs/*/labelled-*")),
        _outputs: (path / RECEIPTS).is_dir(),
    }
    if not any(checks.values()):
        raise NeuroclError(f"{path} is not a store, run, checkpoint, study, export or other output folder of neurocl.")
    for ready in path.glob(".neurocl-ready-*"):
        yield f"{ready} holds output that a killed command had not yet moved in. Run that command again."
    for check in filter(checks.__getitem__, checks):
        yield from check(path)
