import shutil
import socket

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from neurocl.errors import NeuroclError
from neurocl.tasks.promptable import pretrained as slide_sam_base
from neurocl.tasks.promptable.model import SlideSam, SlideSamSettings
from neurocl.tasks.promptable.sliding import Prompt, box_around, grey_range, slide
from tests.tiny_sam import Threshold, write_tiny_sam

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    return write_tiny_sam(tmp_path_factory.mktemp("sam"))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty cache. Fails the test if anything tries to connect."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield tmp_path
    assert not attempts


def build(name, **settings):
    torch.manual_seed(0)
    return SlideSam(SlideSamSettings(name=str(name), **settings))


def inputs(size=32):
    slices = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(1))
    return slices, torch.tensor([[4.5, 6.5, 20.5, 27.5], [9.5, 17.5, 9.5, 17.5]]) / 32, torch.tensor([False, True])


@pytest.mark.parametrize("train_encoder", [False, True])
@torch.no_grad()
def test_untrained_slices_equal_the_pretrained_sam(sam, train_encoder):
    slices, corners, is_point = inputs()
    logits, iou = build(sam, train_encoder=train_encoder)(slices, corners, is_point)
    processor = transformers.SamImageProcessor()
    pixels = (slices - torch.tensor(processor.image_mean)[:, None, None]) / torch.tensor(processor.image_std)[
        :, None, None
    ]
    pretrained = transformers.SamModel.from_pretrained(sam)
    box = pretrained(pixel_values=pixels[:1], input_boxes=torch.tensor([[[4.0, 6, 20, 27]]]))
    point = pretrained(pixel_values=pixels[1:], input_points=torch.tensor([[[[9.0, 17]]]]))
    expected = torch.cat([box.pred_masks, point.pred_masks])[:, 0]
    assert expected.std() > 0.01
    for index in range(3):
        torch.testing.assert_close(logits[:, :, index], expected)
    torch.testing.assert_close(iou, torch.cat([box.iou_scores, point.iou_scores])[:, 0])


def test_lora_trains_q_v_the_patch_embedding_and_the_decoder(sam):
    model = build(sam)
    trains = {name: p for name, p in model.named_parameters() if p.requires_grad and not name.startswith("decoder.")}
    adapters = {f"layers.{n}.attn.qkv.{part}.lora_{x}.default.weight" for n in (0, 1) for part in "qv" for x in "AB"}
    embedding = {"patch_embed.projection.weight", "patch_embed.projection.bias"}
    assert trains.keys() == {f"image_encoder.{name}" for name in adapters | embedding}
    assert all(8 in p.shape for name, p in trains.items() if "lora" in name)
    assert all(p.requires_grad for p in model.decoder.parameters())


@pytest.mark.parametrize("settings", [{}, {"train_encoder": True, "image_size": 16}])
def test_all_that_trains_gets_the_same_gradient_with_activation_checkpointing(sam, settings):
    gradients, passes = [], []
    for checkpointing in (False, True):
        model = build(sam, activation_checkpointing=checkpointing, **settings)
        model.image_encoder.layers[0].layer_norm1.register_forward_hook(lambda *_, on=checkpointing: passes.append(on))
        logits, iou = model(*inputs(model.image_size))
        (logits[:, 0, 1].sum() + iou[:, 0].sum()).backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert all(gradient is not None for gradient in gradients[0].values())
    assert passes == [False, True, True]
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_a_shrunken_window_keeps_its_relative_positions(sam):
    whole, small = (build(sam, image_size=size).image_encoder.layers[0] for size in (32, 12))
    assert (whole.window_size, small.window_size) == (5, 3)
    tables = [
        layer.attn.get_rel_pos(layer.window_size, layer.window_size, layer.attn.rel_pos_w) for layer in (whole, small)
    ]
    torch.testing.assert_close(tables[1], tables[0][:3, :3])


@pytest.mark.parametrize("size", [18, 64])
def test_impossible_image_size(sam, size):
    with pytest.raises(NeuroclError, match="multiple of 4, and at most 32"):
        build(sam, image_size=size)


def test_a_cached_model_loads_without_a_connection(sam, hub_cache):
    repository = hub_cache / "models--lab--tiny"
    shutil.copytree(sam, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert build("lab/tiny").card() == build(sam).card() | {"name": "lab/tiny"}


@pytest.mark.parametrize("name", ["lab/absent", "/no/such/folder"])
def test_in_a_job_a_missing_model_says_how_to_fetch_it(hub_cache, name, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(NeuroclError, match=rf"hf download {name} config.json model.safetensors.*login node"):
        build(name)


def test_outside_a_job_a_missing_model_is_fetched(sam, hub_cache, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"lab/tiny": sam}[name])
    assert slide_sam_base.find_sam("lab/tiny") == sam


def test_a_missing_extra_is_named(sam, monkeypatch):
    monkeypatch.setattr("neurocl.system.extras.find_spec", lambda package: None if package == "peft" else package)
    with pytest.raises(NeuroclError, match=r'needs peft\. Run: pip install "neurocl\[sam\]"'):
        build(sam)


def test_broken_folders_are_refused(sam, tmp_path):
    folder = shutil.copytree(sam, tmp_path / "copy")
    weights = folder / "model.safetensors"
    save_file({name: v for name, v in load_file(sam / weights.name).items() if "neck.conv1" not in name}, weights)
    for damage, message in (
        (lambda: None, r"lacks 1 weights, such as vision_encoder\.neck\.conv1"),
        (lambda: weights.write_bytes(weights.read_bytes()[:999]), "is damaged"),
        (weights.unlink, r"has no model\.safetensors"),
        (lambda: (folder / "config.json").write_text('{"model_type": "vit"}'), "is not a SAM"),
    ):
        damage()
        with pytest.raises(NeuroclError, match=message):
            build(folder)


def leaning_rod():
    """Slices 3 to 16 hold a square that drifts out of its first box. A second rod touches nothing."""
    rod, other = np.zeros((2, 20, 32, 32), bool)
    for index in range(3, 17):
        rod[index, 4:10, index : index + 5] = True
    other[:, 24:30, 4:10] = True
    return rod, (rod | other).astype(np.float16)


def test_sliding_follows_one_structure_to_both_ends():
    rod, volume = leaning_rod()
    assert (slide(Threshold(), volume, (0, 1), Prompt(8, box_around(rod[8])), CPU) == rod).all()


def test_sliding_ends_at_the_volume_and_at_a_tiny_mask():
    rod, volume = (array[5:] for array in leaning_rod())
    volume[8, :12] = 0
    volume[8, 5:7, 14:16] = 1
    found = slide(Threshold(), volume, (0, 1), Prompt(3, box_around(rod[3])), CPU)
    assert (found[:8] == rod[:8]).all() and not found[8:].any()


def test_sliding_ends_at_a_low_predicted_iou():
    rod, volume = leaning_rod()
    volume[12] *= 0.8
    doubts_dim_slices = Threshold(lambda slices: torch.where(slices[:, 1].amax((1, 2)) < 0.9, 0.49, 0.5))
    found = slide(doubts_dim_slices, volume, (0, 1), Prompt(8, box_around(rod[8])), CPU)
    assert np.flatnonzero(found.any(axis=(1, 2))).tolist() == list(range(3, 13))


def test_greys_ignore_the_amount_of_air():
    body = np.linspace(1, 9, 1000).reshape(10, 10, 10)
    assert grey_range(np.pad(body, 2), "percentile") == grey_range(np.pad(body, 20), "percentile")
    assert grey_range(body, "window:-154:325") == (0, 1)
