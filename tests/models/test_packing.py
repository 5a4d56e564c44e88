import pytest
import torch
from timm.models.vision_transformer import Block
from torch.nn import functional

from neurocl.models.encoders.packing import Packing
from neurocl.models.encoders.vit.block import TokenBlock

COUNTS = [6, 1, 4, 5]
REAL = torch.arange(6) < torch.tensor(COUNTS)[:, None]


@pytest.mark.parametrize("attention", [Packing.attend_in_turn, Packing.attend_together], ids=["cpu", "gpu-like"])
def test_a_packed_block_equals_timms_with_filler_masked(attention, monkeypatch):
    monkeypatch.setattr(Packing, "attend_in_turn", attention)
    ours, peer = TokenBlock(16, 2, qkv_bias=True).double(), Block(16, 2, qkv_bias=True, drop_path=0.4).double()
    peer.load_state_dict(ours.state_dict())
    x, packing = torch.randn(4, 6, 16, dtype=torch.float64), Packing(REAL)
    torch.manual_seed(1)
    gates = torch.cat([peer.drop_path1(x.new_ones(4, 1)) for _ in range(2)], dim=1)
    found = ours(packing.pack(x), packing, gates=gates)
    torch.manual_seed(1)
    expected = peer(x, REAL[:, None, None])[REAL]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found.square().sum(), list(ours.parameters())),
        torch.autograd.grad(expected.square().sum(), list(peer.parameters())),
    )


def test_attention_meets_few_lengths_and_little_filler(monkeypatch):
    met = []
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda q, *_: met.append(q.shape[2]) or q)
    lengths = range(600, 900)
    for length in lengths:
        Packing(torch.ones(1, length, dtype=torch.bool)).attend_together(torch.zeros(length, 3, 1, 1))
    assert len(set(met)) == 6
    assert all(length <= padded <= 1.125 * length for length, padded in zip(lengths, met, strict=True))
