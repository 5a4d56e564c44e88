"""How discovery, `prepare` and opening a store grow with the number of scans.

    python scripts/benchmarks/prepare_scale.py FOLDER [--scans 2000 20000]

Writes a BIDS tree of tiny synthetic scans for each size, with a sidecar for each scan and a sessions table for each
subject, and leaves the store in FOLDER/scale_N. Each figure comes from a process of its own and leaves imports out.
"""

import argparse
import json
import logging
import multiprocessing
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np

from neurocl.data.prepare.pipeline import dry_run, prepare
from neurocl.data.store import open_store

SIDE, SPACING = 16, 12.0


def write_sources(root: Path, scans: int) -> None:
    rng = np.random.default_rng(0)
    radius = np.linalg.norm(np.indices((SIDE,) * 3) - (SIDE - 1) / 2, axis=0)
    participants, manifest = ["participant_id\tage"], ["path\tsubject\tsession"]
    for number in range(scans // 2):
        subject, anatomy = f"sub-{number:05d}", (radius < rng.uniform(5, 7)) * rng.uniform(100, 200, radius.shape)
        for visit in (1, 2):
            path = root / f"bids/{subject}/ses-{visit}/anat/{subject}_ses-{visit}_T1w.nii.gz"
            path.parent.mkdir(parents=True)
            voxels = (anatomy + rng.uniform(0, 10, radius.shape)).astype(np.uint8)
            nib.Nifti1Image(voxels, np.diag([SPACING] * 3 + [1])).to_filename(path)
            path.with_name(f"{subject}_ses-{visit}_T1w.json").write_text(json.dumps({"Manufacturer": "synthetic"}))
            manifest.append(f"{path.relative_to(root)}\t{subject}\tses-{visit}")
            plain = root / f"plain/patient{number:05d}/visit{visit}.nii.gz"
            plain.parent.mkdir(parents=True, exist_ok=True)
            plain.hardlink_to(path)
        (root / f"bids/{subject}/{subject}_sessions.tsv").write_text("session_id\tdays\nses-1\t0\nses-2\t365\n")
        participants.append(f"{subject}\t{rng.uniform(20, 80):.1f}")
    (root / "bids/participants.tsv").write_text("\n".join(participants))
    (root / "manifest.tsv").write_text("\n".join(manifest))


def measure(function, arguments, options) -> str:
    logging.disable(logging.WARNING)
    wall, cpu = time.perf_counter(), time.process_time()
    rows = len(function(*arguments, **options))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{rows:>6} {cpu:8.2f} {wall:8.2f} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:9.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scans", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--workers", type=int, default=1)
    chosen = parser.parse_args()
    print(f"{'':24}  scans    CPU s   wall s  peak MiB")
    for scans in chosen.scans:
        root, store = chosen.folder.absolute() / f"sources_{scans}", chosen.folder / f"scale_{scans}"
        if not (root / "manifest.tsv").exists():
            shutil.rmtree(root, ignore_errors=True)
            write_sources(root, scans)
        shutil.rmtree(store, ignore_errors=True)
        build = {"spacing": SPACING, "shape": (SIDE,) * 3, "workers": chosen.workers}
        jobs = {
            "discover BIDS": (dry_run, [[root / "bids"]], {}),
            "discover folder, labels": (dry_run, [[root / "plain"]], {"labels": root / "bids/participants.tsv"}),
            "discover manifest": (dry_run, [[root / "manifest.tsv"]], {}),
            "prepare": (prepare, [[root / "bids"], store], build),
            "prepare again": (prepare, [[root / "bids"], store], build),
            "open": (open_store, [store], {}),
        }
        for name, job in jobs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                print(f"{name:24} {process.submit(measure, *job).result()}", flush=True)
        print(f"report.html: {(store / 'report.html').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
