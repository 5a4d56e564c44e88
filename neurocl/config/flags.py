"""The flags of the one-file trainer that neurocl replaces, mapped onto keys."""

import argparse
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from neurocl.errors import NeuroclError, nearest_choice

log = logging.getLogger(__name__)

# flag: (default, key). The rest of the flags need more than a new name.
_RENAMED = {
    "num_epochs": (100, "train.epochs"),
    "seed": (12, "run.seed"),
    "lr": (1e-4, "optim.lr"),
    "lr_scheduler_step": (10, "optim.decay_every_epochs"),
    "max_same_batch_positives": (2, "sampler.views_per_subject"),
    "max_real_same_batch_positives": (1, "sampler.max_real_scans"),
    "train_second_chance": (0.4, "sampler.revisit_probability"),
    "sampling_second_chance": (1.0, "sampler.scan_probability"),
    "required_augmentations": (2, "augment.chain_length"),
    "max_test_batches": (10, "task.validation_batches"),
}
_OTHERS = {
    "target_dir": "run",
    "model_type": "",
    "batch_size": 16,
    "train_ratio": 0.7,
    "lr_scheduler": "None",
    "uptraining_start_epoch": 101,
    "uptraining_batch": 24,
    "old_total_batch_size": 0,
}
_SWITCHES = ("use_muon", "force_augmentation", "uptraining")
_SCHEDULES: dict[str, dict[str, Any]] = {
    "None": {"optim.schedule": "constant"},
    "StepLR": {"optim.schedule": "step"},
    "CosineAnnealing": {"optim.schedule": "cosine"},
    "warmup+CosineAnnealing": {"optim.schedule": "cosine", "optim.warmup_epochs": 10},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NeuroclError(message)


def _model_name(model_type: str) -> str:
    name = model_type.lower()
    if "vit" not in name:
        return name
    size = re.search(r"tiny|small|base|large|(?<=vit[-_])[tsbl](?![a-z])", name)
    return "vit-" + {"t": "tiny", "s": "small", "b": "base", "l": "large"}[size[0][0] if size else "b"]


def _mapping(flags: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """For each flag, the keys that it sets."""
    if flags.lr_scheduler not in _SCHEDULES:
        raise NeuroclError(f"Unknown --lr_scheduler. {nearest_choice(flags.lr_scheduler, _SCHEDULES)}")
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    run = Path(os.environ.get("PROJECT_DIR", "")) / flags.target_dir
    mapping = {flag: {key: getattr(flags, flag)} for flag, (_, key) in _RENAMED.items()}
    mapping["required_augmentations"]["augment.policy"] = "chain"
    mapping |= {
        "target_dir": {"run.dir": str(run)},
        "model_type": {"model.name": _model_name(flags.model_type or "resnet-18")},
        "batch_size": {"train.batch_size": flags.batch_size * ranks},
        "train_ratio": {"task.train_fraction": flags.train_ratio},
        "lr_scheduler": {"optim.warmup_epochs": 0, **_SCHEDULES[flags.lr_scheduler]},
        "use_muon": {"optim.name": "muon" if flags.use_muon else "adam"},
        "force_augmentation": {"task.augment_first_view": flags.force_augmentation},
    }
    if flags.uptraining:
        del mapping["batch_size"]
        if not flags.model_type:
            del mapping["model_type"]
        mapping |= {
            "target_dir": {"model.init_from": str(run), "run.dir": f"{run}_uptrained"},
            "uptraining_start_epoch": {"model.init_epoch": flags.uptraining_start_epoch - 1},
            "uptraining_batch": {"train.batch_size": flags.uptraining_batch * ranks},
        }
    return mapping


def split_flags(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The keys that the flags set (none if no flag is used), and the words that are not flags."""
    if not any(word.startswith("-") for word in arguments):
        return {}, list(arguments)
    defaults = {flag: default for flag, (default, _) in _RENAMED.items()} | _OTHERS
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    for flag in _SWITCHES:
        parser.add_argument(f"--{flag}", action="store_true")
    flags, words = parser.parse_known_args(arguments)
    for word in words:
        if word.startswith("-"):
            choice = nearest_choice(word, [f"--{flag}" for flag in (*defaults, *_SWITCHES)])
            raise NeuroclError(f"Unknown flag {word}. {choice} Keys take no dashes: train.steps=100.")
    if flags.old_total_batch_size:
        log.info("--old_total_batch_size has no effect: runs are not named by batch size.")
    keys: dict[str, Any] = {}
    for flag, mapped in _mapping(flags).items():
        log.info("--%s %s -> %s", flag, getattr(flags, flag), " ".join(f"{key}={v}" for key, v in mapped.items()))
        keys |= mapped
    return keys, words
