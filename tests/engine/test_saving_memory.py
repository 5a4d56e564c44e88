"""Chunks and activation checkpointing change no result, so only the memory that a run holds shows that they are on."""

import weakref

import pytest
import torch

from neurocl.training.run import train
from tests.every_task import TASK_NAMES, TinyRuns
from tests.runs import RESNET, VIT, assert_bitwise_equal

FINE_VIT = VIT | {"model.patch_size": 4}
RECOMPUTED = {
    "vit": ("contrastive", FINE_VIT | {"model.dropout": 0.3, "model.drop_path": 0.3}),
    "skipping": ("contrastive", FINE_VIT | {"model.skip_background": True}),
    "resnet": ("supervised", RESNET),
    "members": ("cotraining", FINE_VIT),
}


@pytest.fixture(scope="module")
def keys(small_store, tmp_path_factory):
    runs = TinyRuns(small_store, tmp_path_factory.mktemp("memory"))
    return lambda *arguments: runs.keys(*arguments, {"train.steps": 1})


def most_held_for_backward(keys):
    """Train, and return the most bytes of activations that autograd held at once."""
    held, totals = weakref.WeakValueDictionary(), []

    def hold(tensor):
        kept = tensor.detach()
        # A linear layer saves a transposed view of its weight.
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            held[id(kept)] = kept
            totals.append(sum(each.nbytes for each in held.values()))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(hold, lambda kept: kept):
        train(keys)
    return max(totals)


@pytest.mark.parametrize("name", RECOMPUTED)
def test_activation_checkpointing_holds_less_and_changes_no_bit(keys, name):
    task, model = RECOMPUTED[name]
    plain, recomputed = (
        keys(task, f"{name}-{on}", model, {"model.activation_checkpointing": on}) for on in (False, True)
    )
    assert most_held_for_backward(recomputed) < 0.4 * most_held_for_backward(plain)
    assert_bitwise_equal(recomputed["run.dir"], plain["run.dir"])


@pytest.mark.slow
@pytest.mark.parametrize("task", TASK_NAMES)
def test_chunks_of_a_quarter_of_the_batch_hold_a_quarter(keys, task):
    # Every chunk holds the normalised prototypes, and 4,096 would outweigh a tiny network's activations.
    eight = {"train.batch_size": 8} | ({"task.prototypes": 64} if task == "distillation" else {})
    whole, chunked = (keys(task, f"by-{size}", eight, {"train.chunk_size": size}) for size in (None, 2))
    assert most_held_for_backward(chunked) < 0.3 * most_held_for_backward(whole)
