"""Kill real runs and commands at seeded random moments, and check that each ends as an uninterrupted one does.

    python scripts/soak.py [--kills 1000] [--seed 0] [--only CASE ...] [key=value ...]

The kills are dealt to the cases in turn. The scans are synthetic. The libraries are imported once, and each rank of
each job is a fork of this process.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Before torch loads: a pool of threads does not survive a fork.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

from soaking import commands, runs
from soaking.cohorts import make_stores

CASES = [*runs.CASES, *commands.CASES]


def soak(folder: Path, names: list[str], kills: int, seed: int, changes: dict[str, str]) -> None:
    make_stores(folder)
    total = Counter[str]()
    for place, name in enumerate(names):
        if share := len(range(place, kills, len(names))):
            draw = random.Random(f"{seed} {name}")
            if name in runs.CASES:
                landed, verdict = runs.soak(folder, name, share, draw, changes)
            else:
                landed, verdict = commands.soak(folder, name, share, draw)
            total += landed
            print(f"{name}: {verdict} after {dict(landed)}", flush=True)
    print(f"{kills} kills, and all ended well: {dict(total)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="*", metavar="key=value", help="for every run")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=CASES, metavar="CASE", help=", ".join(CASES))
    given = parser.parse_args()
    logging.basicConfig(level=logging.ERROR, stream=sys.stdout)
    with tempfile.TemporaryDirectory(prefix="neurocl-soak-") as scratch:
        keys = dict(word.split("=", 1) for word in given.keys)
        soak(Path(scratch), given.only or CASES, given.kills, given.seed, keys)
