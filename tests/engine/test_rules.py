"""Sharpness-aware steps, the gradient penalty and batch replay, against their definitions in float64."""

from contextlib import ExitStack
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from neurocl.engine.backend.zero_config import complete_zero_config, find_zero_config
from neurocl.errors import NeuroclError
from neurocl.models.batch_norm import GlobalBatchNorm
from neurocl.training.resolve import resolve
from neurocl.training.run import build_loop, train
from tests.launching import on_ranks
from tests.runs import (
    RESNET,
    assert_bitwise_equal,
    assert_same_update,
    build_task,
    final_tensors,
    history,
    initial_model,
    relative_error,
    small_run,
    train_each,
)

# Two ranks get 5 and 4 views.
PLAIN = {"train.batch_size": 9, "train.steps": 2, "optim.momentum": 0, "optim.lr": 0.01, "train.overflow_replays": 20}
# fp16 rounds to 1e-3, and the updates of these runs differ from float32's by about as much.
FP16_ERROR = 5e-3
SEX = {"task.name": "supervised", "task.target": "sex"}
MODELS = {
    "vit": SEX,
    "resnet": SEX | RESNET,
    "batch_norm": SEX | RESNET | {"model.norm": "batch", "train.steps": 1},
    "recomputed": SEX | {"model.activation_checkpointing": True},
    "contrastive": {"sampler.views_per_subject": 3},
}
RULES = {
    "plain": {},
    "sharpness": {"train.sharpness_rho": 0.05},
    "adaptive": {"train.sharpness_rho": 0.5, "train.sharpness_adaptive": True},
    "penalty": {"train.gradient_penalty": 0.1},
}
CASES = [
    *((model, rule, None) for model in MODELS for rule in ("sharpness", "penalty")),
    *((model, rule, 2) for model in ("vit", "resnet") for rule in ("sharpness", "adaptive", "penalty")),
    ("batch_norm", "adaptive", None),
    ("contrastive", "sharpness", 2),
]
LAUNCHED = [
    *(("vit", rule, 2) for rule in ("sharpness", "adaptive", "penalty")),
    *(("batch_norm", rule, None) for rule in ("sharpness", "penalty")),
    ("contrastive", "sharpness", 2),
    ("contrastive", "penalty", None),
]
MIXED = {"task.target": "site", "task.mixup": 0.8, "task.class_weights": [1, 5, 2], "task.label_smoothing": 0.1}
TASKS = {
    "mixed classes": SEX | MIXED,
    "mixed values": SEX | {"task.target": "age", "task.mixup": 0.8},
    "frozen": SEX | RESNET | {"model.norm": "batch", "task.freeze_encoder": True},
    "members": MIXED | {"task.name": "cotraining", "task.members": 3},
}


@pytest.fixture(scope="module")
def keys(small_store, tmp_path_factory):
    return lambda *changes: small_run(small_store, tmp_path_factory.mktemp("run"), PLAIN, *changes)


def length(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm()


def with_torch_batch_norm(model):
    for module in model.modules():
        if isinstance(module, GlobalBatchNorm):
            module.__class__ = nn.BatchNorm3d
    return model


def train_by_definition(keys):
    """The final state and the losses of plain gradient descent on whole batches, with no part of the engine."""
    task, model = build_task(keys), with_torch_batch_norm(initial_model(keys)).double()
    options, weights, losses = task.settings.train, dict(model.named_parameters()), []

    def loss_and_gradient(step, state):
        batch = task.augment(task.load(step, range(options.batch_size)))
        outputs = torch.func.functional_call(model, state, batch.inputs["volumes"].double())
        total, count, _ = task.loss(outputs, batch.targets, step)
        return total / count, torch.autograd.grad(total / count, list(weights.values()), create_graph=True)

    for step in range(options.steps):
        with sdpa_kernel(SDPBackend.MATH):
            loss, gradient = loss_and_gradient(step, {})
            if options.gradient_penalty:
                penalised = loss + options.gradient_penalty * length(gradient)
                gradient = torch.autograd.grad(penalised, list(weights.values()))
        if options.sharpness_rho:
            scales = [w if options.sharpness_adaptive else torch.ones_like(w) for w in weights.values()]
            reach = options.sharpness_rho / length([s.abs() * g for s, g in zip(scales, gradient, strict=True)])
            nearby = {
                name: w + (reach * s**2 * g).detach()
                for (name, w), s, g in zip(weights.items(), scales, gradient, strict=True)
            }
            _, gradient = loss_and_gradient(step, nearby | {name: b.clone() for name, b in model.named_buffers()})
        losses.append(loss.item())
        with torch.no_grad():
            for w, g in zip(weights.values(), gradient, strict=True):
                w -= task.settings.optim.lr * g
    return model.state_dict(), losses


@pytest.fixture(scope="module")
def assert_follows_definition(keys):
    @cache
    def expected(model, rule):
        return train_by_definition(keys(MODELS[model], RULES[rule], {"model.activation_checkpointing": False}))

    def check(case, model, rule):
        (state, losses), start, actual = expected(model, rule), initial_model(case), final_tensors(case["run.dir"])
        trained = dict(start.named_parameters())
        ours, theirs, plain = (
            {name: s[name] for name in trained} for s in (actual, state, expected(model, "plain")[0])
        )
        error, effect = (relative_error(other, theirs, start.state_dict()) for other in (ours, plain))
        print(f"{model}, {rule}: error {error:.1e}; the rule's own effect {effect:.1e}")
        assert error < 1e-4 and effect > 1e-2
        assert [line["loss"] for line in history(case["run.dir"]) if "loss" in line] == pytest.approx(losses, rel=1e-4)
        # One update of the running statistics, from the first pass.
        for name in (name for name in state if "running_" in name):
            torch.testing.assert_close(actual[name], state[name].float(), rtol=1e-4, atol=1e-6)

    return check


@pytest.mark.parametrize(("model", "rule", "chunk"), CASES)
def test_rule_in_one_process(keys, assert_follows_definition, model, rule, chunk):
    train(case := keys(MODELS[model], RULES[rule], {"train.chunk_size": chunk}))
    assert_follows_definition(case, model, rule)


def train_from_scale(keys, scale):
    """Train in fp16 from this loss scale, and return the last scale."""
    with ExitStack() as stack:
        loop = build_loop(keys | {"train.precision": "fp16"}, stack)
        loop.backend.scaler.scale = scale
        loop.run()
        return loop.backend.scaler.scale


def train_all(cases, overflowing):
    assert train_each(cases) == {}
    return train_from_scale(overflowing, 2.0**22)


@pytest.fixture(scope="module")
def two_ranks(keys):
    cases = {case: keys(MODELS[case[0]], RULES[case[1]], {"train.chunk_size": case[2]}) for case in LAUNCHED}
    cases |= {name: keys(changes, {"train.chunk_size": 2}) for name, changes in TASKS.items()}
    overflowing = keys(SEX)
    return cases | {"overflowing": overflowing, "scales": on_ranks(train_all, cases, overflowing)}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "rule", "chunk"), LAUNCHED)
def test_rule_on_two_ranks(two_ranks, assert_follows_definition, model, rule, chunk):
    assert_follows_definition(two_ranks[model, rule, chunk], model, rule)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_mixup_and_class_weights_ignore_ranks_and_chunks(keys, two_ranks, name):
    train(alone := keys(TASKS[name]))
    assert_same_update(two_ranks[name], alone["run.dir"], rel=1e-4)


@pytest.mark.slow
def test_ranks_replay_together(keys, two_ranks):
    train(full := keys(SEX))
    first, second = two_ranks["scales"]
    replayed, start = final_tensors(two_ranks["overflowing"]["run.dir"]), initial_model(full).state_dict()
    assert first == second < 2**22
    assert relative_error(replayed, final_tensors(full["run.dir"]), start) < FP16_ERROR


@pytest.mark.parametrize(("model", "rule"), [("batch_norm", "plain"), ("vit", "sharpness"), ("vit", "penalty")])
def test_an_overflowing_batch_is_replayed_at_a_lower_scale(keys, model, rule):
    changes = MODELS[model] | RULES[rule] | {"train.steps": 1}
    replayed, direct, full = keys(changes), keys(changes), keys(changes)
    scale = train_from_scale(replayed, 2.0**22)
    assert train_from_scale(direct, scale) == scale < 2**22
    assert_bitwise_equal(replayed["run.dir"], direct["run.dir"])
    train(full)
    start = initial_model(full).state_dict()
    assert relative_error(final_tensors(replayed["run.dir"]), final_tensors(full["run.dir"]), start) < FP16_ERROR


def test_replays_are_bounded(keys, caplog):
    case = keys(MODELS["batch_norm"], {"train.overflow_replays": 2})
    assert train_from_scale(case, 2.0**40) == 2.0**37
    assert history(case["run.dir"])[0]["skipped"] and "Step 1 is skipped" in caplog.text
    torch.testing.assert_close(final_tensors(case["run.dir"]), dict(initial_model(case).state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (RULES["sharpness"] | RULES["penalty"], "Unset one"),
        (MODELS["contrastive"] | RULES["penalty"] | {"train.chunk_size": 2}, "train.chunk_size. Unset one"),
        ({"train.sharpness_adaptive": True}, "needs a radius"),
        (MODELS["batch_norm"] | {"train.chunk_size": 2}, "one chunk at a time"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, changes, message):
    with pytest.raises(NeuroclError, match=message):
        train(keys(MODELS["contrastive"] if "task.name" not in changes else {}, changes))


@pytest.mark.parametrize("rule", ["sharpness", "penalty"])
def test_zero_refuses_rules_that_need_whole_tensors(keys, rule):
    settings = resolve(keys(SEX, RULES[rule], {"train.zero": "zero2"}))
    with pytest.raises(NeuroclError, match=f"{next(iter(RULES[rule]))} needs whole tensors"):
        complete_zero_config(find_zero_config(settings), settings, "fp32")
