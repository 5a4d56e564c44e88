"""One changed bit in any file that matters is found, and named."""

import os
import shutil

import pytest

import neurocl
from neurocl.errors import NeuroclError
from tests.data.scans import noise_cohort, prepare_small
from tests.runs import small_run


def flip_a_bit(file):
    """In the middle, and with the file's time kept, as when a disk fails."""
    content, status = bytearray(file.read_bytes()), file.stat()
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(scope="module")
def whole(small_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    prepare_small(noise_cohort(folder / "scans", range(5)), folder / "store")
    neurocl.export(neurocl.train(None, small_run(small_store, folder / "run")), folder / "export")
    keys = small_run(small_store, "run", {"task.name": "supervised", "task.target": "age", "train.steps": 1})
    del keys["run.dir"]
    neurocl.study(None, keys, out=folder / "study", pretrained=[folder / "export"], folds=1, keep_models=True)
    return folder


MATTERS = {
    "store": ["store.json", "scans.tsv", "shards/*"],
    "run": ["metrics.jsonl", "checkpoints/*/*"],
    "export": ["*.*"],
    "study": ["*.json", "cases.tsv", "runs/**/scored.json", "runs/**/model.safetensors"],
}


@pytest.mark.parametrize("kind", MATTERS)
@pytest.mark.parametrize("harm", [flip_a_bit, os.unlink])
def test_each_damaged_file_is_named(whole, tmp_path, kind, harm):
    folder = shutil.copytree(whole / kind, tmp_path / kind)
    assert neurocl.verify(folder) == []
    for pattern in MATTERS[kind]:
        files = [file for file in folder.glob(pattern) if file.is_file()]
        assert files
        for file in files:
            harm(file)
            # A manifest that still reads can only accuse the files that it lists.
            named = file.parent if file.name == "manifest.json" else file
            assert any(str(named) in line for line in neurocl.verify(folder)), file
            shutil.copy2(whole / kind / file.relative_to(folder), file)


def test_reading_a_damaged_scan_names_it_and_the_remedy_works(whole, tmp_path):
    folder = shutil.copytree(whole / "store", tmp_path / "store")
    flip_a_bit(next(folder.glob("shards/*.voxels")))
    with pytest.raises(NeuroclError, match=r"s02\.nii\.gz.*--verify"):
        list(map(neurocl.open_store(folder).__getitem__, range(5)))
    assert prepare_small(whole / "scans", folder, verify=True)[2].equal(neurocl.open_store(whole / "store")[2])
    assert neurocl.verify(folder) == []


def test_a_damaged_export_does_not_load(whole, tmp_path):
    flip_a_bit(shutil.copytree(whole / "export", tmp_path / "export") / "model.safetensors")
    with pytest.raises(NeuroclError, match="does not match its checksum"):
        neurocl.load_encoder(tmp_path / "export")


def test_another_folder_is_not_called_whole(whole):
    with pytest.raises(NeuroclError, match="is not a store"):
        neurocl.verify(whole / "scans")
