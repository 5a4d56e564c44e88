"""Segmentation with few labels: the mean teacher, pretrained U-Nets, and merged labels."""

import logging

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai.losses import DiceCELoss
from torch.nn.functional import cross_entropy

import neurocl
from neurocl.errors import NeuroclError
from neurocl.models.saved.loading import open_model
from neurocl.training.run import train
from tests.runs import assert_bitwise_equal, build_task, final_tensors, history, initial_model, small_run
from tests.segmented import write_cases
from tests.tasks.objectives import PATCHES, UNET, taught_on
from tests.tasks.test_objectives import assert_the_step_follows


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("few") / "cases")


@pytest.fixture(scope="module")
def store(cases):
    return neurocl.prepare(cases, cases.parents[1] / "store", spacing=2.0, workers=1)


@pytest.fixture
def keys(store, tmp_path):
    return lambda name, *changes: small_run(
        store.path, tmp_path / name, PATCHES, UNET, {"train.batch_size": 2}, *changes
    )


PEER = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)


def test_mixed_views_have_one_dice_for_the_slot(keys):
    task, model = build_task(run := keys("run", {"task.mixed_views": True})), initial_model(run)
    model.decoder.head[1].reset_parameters()
    batch = task.augment(task.load(0, range(2)))
    logits, classes, block = model(**batch.inputs), batch.targets["classes"], batch.targets["block"]
    wanted = []
    for slot, inside in enumerate(block):
        first, second = classes[slot], classes[2 + slot]
        labels = torch.cat([first * inside + second * ~inside, second * inside + first * ~inside])
        wanted.append(PEER(torch.cat([*logits[2 * slot : 2 * slot + 2]], 1)[None].double(), labels[None, None]))
    loss = task.loss(logits, batch.targets, 0)
    assert (loss.total / loss.count).item() == pytest.approx(torch.stack(wanted).mean().item(), rel=1e-5)


def test_the_loss_is_that_of_the_teachers_labels_on_swapped_blocks(keys, store):
    taught = taught_on(store.path) | {"task.teacher_start": 0, "task.teacher_weight": 3, "task.mirror": True}
    run = keys("run", taught, {"augment.flip.probability": 0.5, "task.swap_labels": [[17, 53]], "train.steps": 1})
    task, model = build_task(run), initial_model(run)
    batch = task.augment(task.load(0, range(2)))
    # A fresh teacher finds only background. This one must have an opinion.
    model.teacher.decoder.head[1].reset_parameters()
    model.decoder.head[1].reset_parameters()
    outputs, mild, block = model(**batch.inputs), batch.inputs["unlabelled"], batch.targets["block"][:, None]
    votes = (
        model.teacher(mild).double().softmax(1) + model.teacher(mild.flip(2)).double().softmax(1).flip(2)[:, [0, 2, 1]]
    )
    assert len(votes.argmax(1).unique()) == 3
    first, second = outputs[0][::2].double(), outputs[0][1::2].double()
    labelled = PEER(first * block + second * ~block, batch.targets["classes"][:, None])
    wanted = labelled + 3 * cross_entropy(second * block + first * ~block, votes.argmax(1))
    loss = task.loss(outputs, batch.targets, 0)
    assert (loss.total / loss.count).item() == pytest.approx(wanted.item(), rel=1e-5)

    model = initial_model(run)
    loss = task.loss(model(**batch.inputs), batch.targets, 0)
    assert_the_step_follows(loss.total / loss.count, run, model)
    after, name = final_tensors(run["run.dir"]), "encoder.stem.0.weight"
    torch.testing.assert_close(
        after[f"teacher.{name}"], (model.state_dict()[name] + after[name]) / 2, atol=1e-7, rtol=0
    )
    assert "only background" in task.collapse(history(run["run.dir"])[0])


def test_the_teachers_labels_stay_classes_in_half_precision(keys, store):
    taught = taught_on(store.path) | {"task.teacher_start": 0, "train.steps": 1}
    runs = [neurocl.train(None, keys(name, taught, {"train.precision": name})) for name in ("fp32", "bf16")]
    exact, rounded = (history(run)[0]["taught_loss"] for run in runs)
    assert rounded == pytest.approx(exact, rel=2e-2) and rounded != exact


def test_images_and_labels_swap_the_same_block(keys, store):
    task = build_task(keys("run", {"task.unlabelled": store.path, "task.teacher_start": 0, "augment.preset": "off"}))
    loaded = task.load(0, range(2))
    batch, first = task.augment(loaded), loaded.inputs["volumes"][:2, :, 2:-2, 2:-2, 2:-2].float()
    block, second = batch.targets["block"][:, None], batch.inputs["unlabelled"]
    assert torch.equal(batch.inputs["volumes"][::2], first * block + second * ~block)
    assert torch.equal(batch.inputs["volumes"][1::2], second * block + first * ~block)


def test_until_the_teacher_starts_the_two_arms_are_the_same(keys, store):
    arms = [keys("alone", {"task.mixed_views": True}), keys("taught", taught_on(store.path))]
    alone, taught = ([line["loss"] for line in history(neurocl.train(None, arm))[:3]] for arm in arms)
    assert alone[0] == taught[0] and alone[1] != taught[1]
    model = neurocl.export(arms[1]["run.dir"], arms[1]["run.dir"] + "-model")
    assert open_model(model).weights().keys() == open_model(arms[0]["run.dir"]).weights().keys()
    assert neurocl.load_model(arms[1]["run.dir"])(store[0][None]).shape == (1, 3, *store[0].shape[1:])


def test_held_out_subjects_are_left_out_under_any_name(keys, store, cases, tmp_path):
    table = pd.read_csv(cases).drop(columns="segmentation").assign(split=["test", *["train"] * 7])
    table["subject"] = ["a", "b", "c", "case6", "e", "f", "g", "h"]
    table.to_csv(cases.with_name("unlabelled.csv"), index=False)
    other = neurocl.prepare(cases.with_name("unlabelled.csv"), tmp_path / "other", like=store.path, workers=1)
    run = keys("run", {"task.unlabelled": other.path, "task.labelled_subjects": 1, "train.steps": 1})
    # a is a test subject there, case6 validates here, and f, g and h have the scans that do.
    assert sorted(other.scans["subject"].iloc[build_task(run).unlabelled.rows]) == ["b", "c", "e"]
    seen = open_model(neurocl.train(None, run)).card.seen
    assert len(seen.with_labels) == 1 and len(seen.without_labels) in (2, 3)
    with pytest.raises(NeuroclError, match="other scans"):
        train(run | {"task.unlabelled": store.path, "train.steps": 2})


def test_an_unlabelled_store_on_another_grid_is_refused(keys, small_store):
    with pytest.raises(NeuroclError, match=r"spacing: 12.0 against 2.0.*--like"):
        train(keys("run", {"task.unlabelled": small_store}))


def test_a_one_channel_u_net_starts_a_two_channel_segmenter(keys, small_store, tmp_path, caplog):
    network = UNET | {"model.stem_stride": 2}
    pretrained = neurocl.train(None, small_run(small_store, tmp_path / "masked", network, {"task.name": "masked"}))
    with caplog.at_level(logging.INFO, "neurocl"):
        run = neurocl.train(None, keys("run", {"model.init_from": pretrained, "optim.lr": 1e-12}))
    assert "Loaded: encoder, decoder.enlargements, decoder.blocks, decoder.detail (" in caplog.text
    assert "New: decoder.head (" in caplog.text
    before, after = open_model(pretrained), neurocl.load_model(run).network
    volumes = torch.rand(1, 1, 16, 16, 16)
    torch.testing.assert_close(after.encoder(volumes.repeat(1, 2, 1, 1, 1)), before.encoder()(volumes))
    torch.testing.assert_close(after.decoder.blocks.state_dict(), before.weights("decoder.blocks."))


def test_the_encoder_can_be_frozen_or_slowed(keys):
    start, moved = initial_model(keys("start")).state_dict(), {}
    for name, change in {
        "full": {},
        "slow": {"optim.encoder_lr_scale": 0.25},
        "frozen": {"task.freeze_encoder": True},
    }.items():
        after = final_tensors(neurocl.train(None, keys(name, change, {"train.steps": 1})))
        moved[name] = [
            (after[part] - start[part]).norm().item() for part in ("encoder.stem.0.weight", "decoder.head.1.weight")
        ]
    encoder, decoder = moved["full"]
    assert moved["slow"] == pytest.approx([encoder / 4, decoder], rel=1e-3)
    assert moved["frozen"] == pytest.approx([0, decoder], rel=1e-3)


@pytest.mark.parametrize(
    ("change", "becomes"), [({"task.merge_labels": [[17, 53]]}, 17), ({"task.drop_labels": [53]}, 0)]
)
def test_merging_or_dropping_labels_equals_editing_the_files(change, becomes, keys, store, tmp_path):
    edited = write_cases(tmp_path / "edited")
    for path in edited.parent.glob("*/labels.nii.gz"):
        image = nib.load(path)
        nib.Nifti1Image(np.where((labels := image.get_fdata()) == 53, becomes, labels), image.affine).to_filename(path)
    plain = neurocl.prepare(edited, tmp_path / "store", spacing=2.0, workers=1)
    runs = [neurocl.train(None, keys("keys", change)), neurocl.train(None, keys("files", {"data.store": plain.path}))]
    assert_bitwise_equal(*runs)
    reports = [neurocl.evaluate(run, own, run / "report") for run, own in zip(runs, (store, plain), strict=True)]
    assert reports[0]["summary"] == reports[1]["summary"]


def test_a_start_that_saw_the_validation_scans_is_named(keys, caplog):
    first = neurocl.train(None, keys("first", {"task.fold": 1, "train.steps": 1}))
    train(keys("fold", {"model.init_from": first, "task.fold": 0, "train.steps": 1}))
    assert "of the validation scans, which may flatter it" in caplog.text
