import logging

import pytest
import yaml

from neurocl.config.durations import parse_duration
from neurocl.config.recipe import read_arguments
from neurocl.config.section import nest
from neurocl.config.shipped import shipped
from neurocl.errors import NeuroclError
from neurocl.training.resolve import resolve

CLEAN = (
    "# Zürich\ndata:\n  store: S\ntrain:\n  steps: 7\noptim:\n  name: adamw\n  lr: 1e-3\nbudget:\n  time: 23:30:00\n"
)


def settings_of(*arguments):
    return resolve(read_arguments([str(argument) for argument in arguments]))


def from_file(folder, content):
    (folder / "recipe.yaml").write_bytes(content)
    return settings_of(folder / "recipe.yaml")


@pytest.mark.parametrize("recipe", sorted(path.stem for path in shipped("recipes").glob("*.yaml")))
def test_shipped_recipes_resolve_and_their_saved_config_reads_back(recipe, tmp_path):
    needs = ["task.target=age"] if recipe in ("finetune", "cotrain") else []
    settings = settings_of(recipe, "data.store=S", "budget.time=90s", *needs)
    assert from_file(tmp_path, yaml.safe_dump(nest(settings.flat())).encode()) == settings


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r", "\n\n")),
        CLEAN.upper().encode(),
        CLEAN.replace(" ", "\xa0").encode(),
    ],
)
def test_recipes_as_editors_save_them(content, tmp_path):
    settings = from_file(tmp_path, content)
    assert (settings.train.steps, settings.optim.name, settings.optim.lr) == (7, "adamw", 1e-3)
    assert settings.budget.time == 23.5 * 3600


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("My recipe\n" + CLEAN, "start a title with #"),
        (CLEAN.replace("  ", "\t"), "line 3.*indent with spaces"),
        (CLEAN + "train:\n  steps: 8\n", "train is given twice"),
        (CLEAN.replace("1e-3", "0,001"), "optim.lr=0,001"),
        ("base: recipe.yaml", "its own base"),
        ("", "holds no settings"),
    ],
)
def test_bad_recipes_name_the_cause(content, cause, tmp_path):
    with pytest.raises(NeuroclError, match=cause):
        from_file(tmp_path, content.encode())


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("train.batchsize=4", "Did you mean train.batch_size"),
        ("optim.name=adamv", "Did you mean adam"),
        ("model.name=resnet19", "Did you mean resnet1"),
        ("train.steps=0", "train.steps=0"),
        ("optim.lr=nan", "finite"),
        ("budget.time=90", "with its unit"),
        ("sampler.views_per_subject=1", "no positives"),
        ("model.patch_size=8", "applies to a vit"),
        ("pretrain-cpu", "one recipe"),
        ("--num_epoch=3", "Did you mean --num_epochs"),
    ],
)
def test_mistakes_get_the_nearest_valid_choice(word, advice):
    with pytest.raises(NeuroclError, match=advice):
        settings_of("demo", word)


def test_a_base_recipe_and_alternative_keys(tmp_path):
    settings = from_file(tmp_path, b"base: pretrain-vit-b\ndata: {store: S}\ntrain: {steps: 5}\nrun: {dir: 007}")
    assert (settings.model.name, settings.train.steps, settings.train.epochs) == ("vit-base", 5, None)
    assert str(settings.run.dir) == "007"


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("5:03", 303), ("23:30:00", 84600), ("1-02:00:00", 93600)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_single_script_flags(monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("PROJECT_DIR", "/project")
    flags = "--target_dir a --model_type ViT_small --batch_size 6 --lr_scheduler warmup+CosineAnnealing --use_muon"
    with caplog.at_level(logging.INFO):
        keys = settings_of(*flags.split(), "--old_total_batch_size", 64, "data.store=S").flat()
    expected = {
        "run.dir": "/project/a",
        "run.seed": 12,
        "model.name": "vit-small",
        "train.batch_size": 24,
        "train.epochs": 100,
        "optim.name": "muon",
        "optim.schedule": "cosine",
        "optim.warmup_epochs": 10,
        "sampler.max_real_scans": 1,
        "augment.policy": "chain",
        "task.augment_first_view": False,
    }
    assert {key: keys[key] for key in expected} == expected
    assert "--batch_size 6 -> train.batch_size=24" in caplog.text
    assert "--old_total_batch_size has no effect" in caplog.text


def test_another_family_of_encoder_drops_the_recipes_shape():
    vit, resnet = (settings_of("pretrain-cpu", "data.store=S", f"model.name={name}") for name in ("vit-s", "resnet18"))
    assert (vit.model.name, vit.model.width, vit.flat().get("model.regions")) == ("vit-small", None, None)
    assert (resnet.model.width, resnet.model.stem) == (16, "light")


def test_a_monai_network_keeps_the_shape_of_a_recipes_u_net():
    before, after = (
        settings_of("segment-few-cpu", "data.store=S", *more).model for more in ([], ["model.name=dynunet"])
    )
    assert (after.name, after.levels, after.stem_stride) == ("dynunet", before.levels, before.stem_stride)
