"""The CUDA paths, on every GPU of the machine up to two: NCCL, ZeRO, fp16 and bf16."""

import pytest
import torch

from tests.launching import on_ranks
from tests.runs import RESNET, VIT, small_run, train_each, update_error

pytestmark = [pytest.mark.gpu(rehearsable=True), pytest.mark.slow]

MODELS = {"vit": VIT | {"model.skip_background": True}, "resnet": RESNET}
ADAM = {"optim.name": "adamw", "optim.lr": 1e-3}
BACKENDS = (None, "zero1", "zero2", "zero3", "zero3_offload")
# CUDA's kernels differ with the batch size and add in no fixed order, so fp32 is looser here than on a CPU.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.3}
if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
    del TOLERANCES["bf16"]
CASES = [(model, backend, precision) for model in MODELS for backend in BACKENDS for precision in TOLERANCES]
if not torch.cuda.is_available():
    # For the rehearsal: on maps of a voxel or two, a CPU's half-precision convolutions sometimes give NaN.
    CASES = [case for case in CASES if case[0] == "vit" or case[2] == "fp32"]


@pytest.fixture(scope="module")
def launched(small_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")

    def keys(name, model, *changes):
        return small_run(small_store, folder / f"{name}-{model}", MODELS[model], {"train.precision": "fp32"}, *changes)

    alone = {model: keys("alone", model, {"train.steps": 1}) for model in MODELS} | {"adam": keys("adam", "vit", ADAM)}
    cases = {}
    for model, backend, precision in CASES:
        changes = {"train.zero": backend, "train.precision": precision, "train.chunk_size": 3, "train.steps": 1}
        cases[model, backend, precision] = keys(f"{backend}-{precision}", model, changes)
    for step, backend in enumerate(("zero2", "zero3"), 1):
        cases["moved", step] = keys("moved", "vit", ADAM, {"train.zero": backend, "pause_at": step})
    cases["moved", 3] = keys("moved", "vit", ADAM)
    assert on_ranks(train_each, alone, config="1gpu", ranks=1, gpu=True) == [{}]
    ranks = min(torch.cuda.device_count(), 2) or 2
    assert not any(on_ranks(train_each, cases, config="4gpu" if ranks > 1 else "1gpu", ranks=ranks, gpu=True))
    return alone | cases


@pytest.mark.parametrize(("model", "backend", "precision"), CASES)
def test_the_update_equals_one_gpu_in_float32(launched, model, backend, precision):
    assert update_error(launched[model, backend, precision], launched[model]["run.dir"]) < TOLERANCES[precision]


def test_a_run_moves_from_zero2_to_zero3_to_ddp(launched):
    assert update_error(launched["moved", 3], launched["adam"]["run.dir"]) < 1e-2
