"""`version-1-every-task.tar.xz` was written by commit bfa4391 from synthetic scans, and is never written again.

It has the stores `heads` and `petct`, raw `scans`, a tiny random `sam`, `interface.json`, and a folder for each
sample: its `keys.json`, a `run` paused three steps before its end (those whose config.yaml sets `train.zero` on two
real ranks), that run's `export`, and under `expected` what that commit predicted from it and made of it by resuming.
"""

import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("version-1-every-task.tar.xz"), folder, filter="data")
    return folder


@pytest.fixture
def among_samples(unpacked, tmp_path, monkeypatch):
    """Works in a copy of the archive, whose runs name their stores by relative paths."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "samples"))
