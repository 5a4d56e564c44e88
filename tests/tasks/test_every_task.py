"""Each task gets ranks, ZeRO and resuming from the loop."""

import pytest

from neurocl.training.run import train
from tests.every_task import TASK_NAMES, TinyRuns
from tests.launching import on_ranks
from tests.runs import assert_bitwise_equal, assert_same_update, status, train_each

pytestmark = pytest.mark.slow

LAYOUTS = {"ddp": {}, "zero2": {"train.zero": "zero2", "train.chunk_size": 2}}


@pytest.fixture(scope="module")
def keys(small_store, tmp_path_factory):
    return TinyRuns(small_store, tmp_path_factory.mktemp("every_task")).keys


@pytest.fixture(scope="module")
def launched(keys):
    cases = {}
    for task in TASK_NAMES:
        cases |= {(task, name): keys(task, name, changes) for name, changes in LAYOUTS.items()}
        cases[task, "pause"] = keys(task, "resumed", LAYOUTS["zero2"], {"pause_at": 2})
        cases[task, "resumed"] = keys(task, "resumed", LAYOUTS["zero2"])
    assert on_ranks(train_each, cases) == [{}, {}]
    return cases


@pytest.mark.parametrize("task", TASK_NAMES)
def test_one_rank_two_ranks_zero2_and_a_resume_agree(keys, launched, task):
    train(alone := keys(task, "alone"))
    # Among a U-Net's millions of activations, rounding pushes one across its ReLU's kink now and then.
    tolerance = 1e-3 if task == "segmentation" else 1e-5
    for name in LAYOUTS:
        assert_same_update(launched[task, name], alone["run.dir"], tolerance)
    assert status(launched[task, "resumed"]["run.dir"])["first_step"] == 2
    assert_bitwise_equal(launched[task, "resumed"]["run.dir"], launched[task, "zero2"]["run.dir"])
