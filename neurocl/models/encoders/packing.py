"""Views with different numbers of tokens, laid end to end, so that no work goes to filler."""

import torch
from torch import Tensor
from torch.nn import functional


def padded_length(tokens: int) -> int:
    """Rounded up to 16, or by at most an eighth. cuDNN's attention builds a graph for each length that it meets."""
    unit = max(2 ** (tokens.bit_length() - 4), 16)
    return tokens + -tokens % unit


class Packing:
    """Between `[B, T, D]`, where `real [B, T]` masks the tokens that are not filler, and `[N, D]`."""

    def __init__(self, real: Tensor) -> None:
        self.real, self.counts = real, real.sum(1).tolist()
        self.views, self.slots = real.nonzero(as_tuple=True)
        self._attended = functional.pad(real, (0, padded_length(real.shape[1]) - real.shape[1]))

    def pack(self, x: Tensor) -> Tensor:
        return x[self.views, self.slots]

    def unpack(self, x: Tensor) -> Tensor:
        """Filler is 0."""
        return self._spread(x, self.real.shape)

    def _spread(self, x: Tensor, shape: torch.Size) -> Tensor:
        return x.new_zeros(*shape, *x.shape[1:]).index_put_((self.views, self.slots), x)

    def attend_together(self, qkv: Tensor) -> Tensor:
        """From `[N, 3, heads, d]` to `[N, heads, d]`, within each view."""
        q, k, v = self._spread(qkv, self._attended.shape).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, self._attended[:, None, None])
        return self.pack(attended.transpose(1, 2))

    @torch.compiler.disable
    def attend_in_turn(self, qkv: Tensor) -> Tensor:
        """The same without filler or a mask, but with a call for each view, which would keep a GPU waiting."""
        views = (view.permute(1, 2, 0, 3)[:, None] for view in qkv.split(self.counts))
        return torch.cat(
            [functional.scaled_dot_product_attention(*parts).squeeze(0).transpose(0, 1) for parts in views]
        )
