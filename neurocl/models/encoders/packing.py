"""Views with different numbers of tokens, laid end to end, so that no work goes to filler."""

import torch
from torch import Tensor
from torch.nn import functional


class Packing:
    """Between `[B, T, D]`, where `real [B, T]` masks the tokens that are not filler, and `[N, D]`."""

    def __init__(self, real: Tensor) -> None:
        self.real, self.counts = real, real.sum(1).tolist()
        self.views, self.slots = real.nonzero(as_tuple=True)

    def pack(self, x: Tensor) -> Tensor:
        return x[self.views, self.slots]

    def unpack(self, x: Tensor) -> Tensor:
        """Filler is 0."""
        return x.new_zeros(*self.real.shape, *x.shape[1:]).index_put_((self.views, self.slots), x)

    def attend_together(self, qkv: Tensor) -> Tensor:
        """From `[N, 3, heads, d]` to `[N, heads, d]`, within each view."""
        q, k, v = self.unpack(qkv).permute(2, 0, 3, 1, 4)
        return self.pack(functional.scaled_dot_product_attention(q, k, v, self.real[:, None, None]).transpose(1, 2))

    @torch.compiler.disable
    def attend_in_turn(self, qkv: Tensor) -> Tensor:
        """The same without filler or a mask, but with a call for each view, which would keep a GPU waiting."""
        views = (view.permute(1, 2, 0, 3)[:, None] for view in qkv.split(self.counts))
        return torch.cat(
            [functional.scaled_dot_product_attention(*parts).squeeze(0).transpose(0, 1) for parts in views]
        )
