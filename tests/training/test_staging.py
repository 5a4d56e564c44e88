import shutil

import pytest
import torch

from neurocl.data.store import open_store
from neurocl.errors import NeuroclError
from neurocl.training.resolve import resolve
from neurocl.training.stores import open_run_store
from tests.runs import small_run
from tests.training.interruptions import quota


@pytest.fixture
def stage(small_store, tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_DISK", str(tmp_path / "disk"))
    return lambda to="$NODE_DISK/a b", store=small_store: open_run_store(
        resolve(small_run(store, tmp_path / "run", {"data.stage_to": to}))
    )


def test_the_copy_stands_alone(stage, small_store, tmp_path):
    staged = stage(store=shutil.copytree(small_store, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    assert staged.path.parent == tmp_path / "disk" / "a b"
    copy, original = open_store(staged.path), open_store(small_store)
    assert copy.scans.equals(original.scans)
    assert all(torch.equal(copy[row], original[row]) for row in range(len(original)))


def test_a_later_job_copies_only_what_is_not_whole(stage):
    copy = stage().path
    shard, index = next(copy.rglob("*.voxels")), (copy / "store.json").stat().st_ino
    content = shard.read_bytes()
    shard.write_bytes(content[:100])
    stage()
    assert shard.read_bytes() == content and (copy / "store.json").stat().st_ino == index


def test_an_unset_variable_is_named(stage):
    with pytest.raises(NeuroclError, match=r"data.stage_to=\$NO_SUCH_DISK names a variable that is not set"):
        stage("$NO_SUCH_DISK")


def test_a_full_local_disk_is_a_plain_error(stage, tmp_path):
    with pytest.raises(NeuroclError, match=r"Change or unset data\.stage_to"), quota() as fill:
        fill()
        stage()
    assert not list((tmp_path / "disk").rglob(".*"))
