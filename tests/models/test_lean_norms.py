import copy

import pytest
import torch
from torch import nn

from neurocl.engine.backend.precision import Autocast
from neurocl.models.norms import LeanGroupNorm, LeanInstanceNorm, ViewNorm, use_lean_norms

LAYERS = {
    "groups": lambda: nn.GroupNorm(2, 6),
    "one group": lambda: nn.GroupNorm(1, 6),
    "a group for each channel": lambda: nn.GroupNorm(6, 6),
    "no weights": lambda: nn.GroupNorm(3, 6, affine=False),
    "instance": lambda: nn.InstanceNorm3d(6, affine=True),
    "plain instance": lambda: nn.InstanceNorm3d(6),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def lean_and_exact(kind, device="cpu"):
    torch.manual_seed(0)
    lean = LAYERS[kind]()
    for parameter in lean.parameters():
        nn.init.normal_(parameter)
    exact = copy.deepcopy(lean).double()
    use_lean_norms(lean)
    assert isinstance(lean, LeanGroupNorm | LeanInstanceNorm) and lean.state_dict().keys() == exact.state_dict().keys()
    return lean.to(device), exact.to(device)


def output_and_gradients(layer, x, weights, second=False):
    leaves = [x := x.detach().requires_grad_(), *layer.parameters()]
    y = layer(x)
    gradients = torch.autograd.grad((y * weights).sum(), leaves, create_graph=second)
    if second:
        gradients = torch.autograd.grad(sum(each.pow(3).sum() for each in gradients), leaves, materialize_grads=True)
    return [y, *gradients]


def assert_near(found, expected, tolerance):
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("second", [False, True], ids=["first", "second"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["first", "last"])
@pytest.mark.parametrize("kind", LAYERS)
def test_float32_derivatives_equal_torchs_in_float64(kind, layout, second, device):
    lean, exact = lean_and_exact(kind, device)
    x, weights = (torch.randn(3, 6, 4, 5, 7, device=device).contiguous(memory_format=layout) + 1 for _ in range(2))
    expected = output_and_gradients(exact, x.double(), weights, second)
    assert_near(output_and_gradients(lean, x, weights, second), expected, 2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_only_the_results(dtype, device):
    """So far from zero, a mean in half precision would shift the output by many times its rounding."""
    lean, exact = lean_and_exact("groups", device)
    x, weights = (torch.randn(2, 6, 8, 8, 8, device=device).add(mean).to(dtype) for mean in (50.3, 0))
    found = output_and_gradients(lean, x, weights)
    assert [each.dtype for each in found] == [dtype, dtype, torch.float32, torch.float32]
    expected = output_and_gradients(exact, x.double(), weights)
    assert_near(found[:2], expected[:2], torch.finfo(dtype).eps / 2)
    assert_near(found[2:], expected[2:], 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["first", "last"])
def test_a_view_norm_is_instance_normalisation(layout, device):
    exact, ours = lean_and_exact("instance", device)[1], ViewNorm(6).to(device)
    ours.load_state_dict(exact.state_dict())
    x, weights = (torch.randn(3, 6, 4, 5, 7, device=device).contiguous(memory_format=layout) + 1 for _ in range(2))
    assert_near(output_and_gradients(ours, x, weights), output_and_gradients(exact, x.double(), weights), 2e-5)
    expected = output_and_gradients(exact, x.double(), weights, second=True)
    assert_near(output_and_gradients(ours, x, weights, second=True), expected, 2e-5)


def test_features_without_voxels_and_a_compiled_layer():
    lean, exact = lean_and_exact("groups")
    for layer, shape in ((lean, (5, 6)), (torch.compile(lean, backend="eager", fullgraph=True), (2, 6, 3, 3, 3))):
        x, weights = torch.randn(shape), torch.randn(shape)
        assert_near(output_and_gradients(layer, x, weights), output_and_gradients(exact, x.double(), weights), 1e-4)


def test_other_layers_and_the_cpu_keep_torchs_own():
    class Own(nn.GroupNorm):
        pass

    use_lean_norms(others := nn.Sequential(Own(2, 6), nn.InstanceNorm3d(6, track_running_stats=True)))
    Autocast(on_cpu := nn.GroupNorm(2, 6), torch.device("cpu"), "bf16", compiled=False)
    assert [type(layer) for layer in (*others, on_cpu)] == [Own, nn.InstanceNorm3d, nn.GroupNorm]
