"""Each objective gives one update on one process, DDP and ZeRO 1 to 3, whole or in chunks, and resumes exactly."""

from contextlib import ExitStack

import pytest

from neurocl.training.run import build_loop, train
from tests.every_task import TinyRuns
from tests.launching import on_ranks
from tests.runs import assert_bitwise_equal, assert_same_update, small_run, status, train_each
from tests.tasks.objectives import DROPPING_VIT, PATCHES, PRETRAINING, UNET, taught_on

pytestmark = pytest.mark.slow

SEGMENTERS = {
    "teacher vit": DROPPING_VIT | {"model.filters": 4, "model.stem_stride": 4},
    "teacher unet": UNET,
    "teacher with carried labels": UNET | {"task.carry_labels": True, "task.labelled_subjects": 2},
}
CHUNKS = {"train.chunk_size": 2}
LAYOUTS = {
    "ddp": {},
    "ddp in chunks": CHUNKS,
    "zero1": {"train.zero": "zero1"},
    "zero2 in chunks": CHUNKS | {"train.zero": "zero2"},
    "zero3 in chunks": CHUNKS | {"train.zero": "zero3"},
}
EVERYWHERE = ("masked vit", "hybrid vit", "distillation vit", "teacher vit")
NAMES = [*PRETRAINING, *SEGMENTERS]


def layouts(name):
    return list(LAYOUTS) if name in EVERYWHERE else ["ddp", "zero3 in chunks"]


@pytest.fixture(scope="module")
def keys(small_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    segmented = TinyRuns(small_store, folder).segmentation()["data.store"]
    taught = PATCHES | taught_on(segmented) | {"data.store": segmented, "task.overlap": 0}
    recipes = PRETRAINING | {name: taught | network for name, network in SEGMENTERS.items()}
    return lambda name, run, *changes: small_run(small_store, folder / f"{name}-{run}", recipes[name], *changes)


def train_and_measure_teacher(cases, sharded):
    with ExitStack() as stack:
        teacher = build_loop(sharded, stack).backend.model.encoder
        held = sum(weight.ds_tensor.numel() for weight in teacher.parameters())
        whole = sum(weight.ds_numel for weight in teacher.parameters())
    return train_each(cases), held / whole


@pytest.fixture(scope="module")
def launched(keys):
    cases = {}
    for name in NAMES:
        cases |= {(name, layout): keys(name, layout, LAYOUTS[layout]) for layout in layouts(name)}
        if name in EVERYWHERE:
            cases[name, "paused"] = keys(name, "resumed", LAYOUTS["zero3 in chunks"], {"pause_at": 2})
            cases[name, "resumed"] = keys(name, "resumed", LAYOUTS["zero3 in chunks"])
    results = on_ranks(train_and_measure_teacher, cases, keys("distillation vit", "sharded", {"train.zero": "zero3"}))
    assert [refusals for refusals, _ in results] == [{}, {}]
    return cases, [share for _, share in results]


@pytest.mark.parametrize("name", NAMES)
def test_every_layout_gives_the_update_of_one_process(keys, launched, name):
    train(alone := keys(name, "alone"))
    # Among a U-Net's activations, rounding pushes one across its ReLU's kink now and then.
    tolerance = 1e-3 if "unet" in name or "teacher" in name else 2e-5
    for layout in layouts(name):
        assert_same_update(launched[0][name, layout], alone["run.dir"], tolerance)


@pytest.mark.parametrize("name", EVERYWHERE)
def test_a_resume_is_exact(launched, name):
    resumed, whole = (launched[0][name, run]["run.dir"] for run in ("resumed", "zero3 in chunks"))
    assert status(resumed)["first_step"] == 2
    assert_bitwise_equal(resumed, whole)


def test_under_zero3_each_rank_holds_half_of_the_teacher(launched):
    assert launched[1] == pytest.approx([0.5, 0.5], abs=0.01)
