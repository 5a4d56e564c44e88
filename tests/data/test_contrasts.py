import numpy as np
import pytest
import torch

import neurocl
from neurocl.errors import NeuroclError
from tests.data.scans import prepare_small, save_noise, write
from tests.runs import build_task, small_run

BOTH = {"suffix": ["T1w", "FLAIR"], "fractions": (1, 0, 0)}


@pytest.fixture
def bids(tmp_path):
    """Four people. The last has no FLAIR."""
    for number in range(7):
        name = f"sub-{number // 2}"
        save_noise(tmp_path / f"bids/{name}/anat/{name}_{('T1w', 'FLAIR')[number % 2]}.nii.gz", number)
    return write(tmp_path / "bids/dataset_description.json", "{}").parent


def test_a_visit_without_a_contrast_is_kept_on_request(bids, tmp_path, said):
    assert len(prepare_small(bids, tmp_path / "whole", **BOTH)) == 3
    assert "--allow-missing" in said.text
    store = prepare_small(bids, tmp_path / "all", allow_missing=True, **BOTH)
    assert store.preprocessing.channels == ("t1w", "flair")
    assert [store.record(row).get("missing") for row in range(4)] == [None, None, None, ["flair"]]
    assert store.voxels(3).any(axis=(1, 2, 3)).tolist() == [True, False]


def test_channel_dropout_leaves_a_channel_and_the_model_takes_incomplete_visits(bids, tmp_path):
    store = prepare_small(bids, tmp_path / "all", allow_missing=True, **BOTH)
    keys = small_run(store.path, tmp_path / "run", {"augment.channel_dropout": 0.5, "train.batch_size": 8})
    task, patterns = build_task(keys), set()
    for step in range(12):
        batch = task.load(step, range(8))
        present = (
            task.augment(batch.map(lambda x: x.float() if x.dtype == torch.half else x))
            .inputs["volumes"]
            .flatten(2)
            .any(2)
            .tolist()
        )
        patterns |= {(row == 3, *own) for row, own in zip(batch.rows, present, strict=True)}
    assert patterns == {(False, True, True), (False, True, False), (False, False, True), (True, True, False)}
    features = neurocl.embed(neurocl.train(None, keys), bids)
    assert len(features) == 4 and np.isfinite(features["f0"]).all()


def test_separate_contrasts_are_each_others_positives(bids, tmp_path):
    store = prepare_small(bids, tmp_path / "store", separate_contrasts=True, **BOTH)
    assert store.scans["contrast"].tolist() == ["t1w", "flair"] * 3 + ["t1w"]
    rows = build_task(small_run(store.path, tmp_path / "run", {"train.batch_size": 8})).load(0, range(8)).rows
    assert sorted(map(sorted, zip(rows[::2], rows[1::2], strict=True))) == [[0, 1], [2, 3], [4, 5], [6, 6]]


def test_a_pattern_may_name_the_channel(tmp_path):
    for number in range(4):
        save_noise(tmp_path / f"scans/p{number // 2}_{('t1', 't2')[number % 2]}.nii", number)
    with pytest.raises(NeuroclError, match=r"--pattern '\{subject\}_\{channel\}'"):
        prepare_small(tmp_path / "scans", tmp_path / "store")
    store = prepare_small(tmp_path / "scans", tmp_path / "store", pattern="{subject}_{channel}")
    assert (len(store), store.preprocessing.channels) == (2, ("t1", "t2"))
