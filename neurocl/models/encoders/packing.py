"""Views with different numbers of tokens, laid end to end, so that no work goes to filler."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional


def padded_length(tokens: int) -> int:
    """Rounded up to 16, or by at most an eighth. cuDNN's attention builds a graph for each length that it meets."""
    unit = max(2 ** (tokens.bit_length() - 4), 16)
    return tokens + -tokens % unit


@cache
def varying_attention(device: torch.device) -> Callable[..., Tensor] | None:
    """torch's attention over sequences of varying length, which needs torch 2.10 and Ampere."""
    if torch.__version__ < (2, 10) or torch.cuda.get_device_capability(device)[0] < 8:  # type: ignore[operator]
        return None
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn  # type: ignore[return-value]


class Packing:
    """Between `[B, T, D]`, where `real [B, T]` masks the tokens that are not filler, and `[N, D]`.

    `counts` are the sums of its rows. Given those, nothing here waits for the device.
    """

    def __init__(self, real: Tensor, counts: Sequence[int] | None = None) -> None:
        self.real, self.counts = real, list(counts or real.sum(1).tolist())
        places = real.flatten().sort(descending=True, stable=True).indices[: sum(self.counts)]
        self.views, self.slots = places // real.shape[1], places % real.shape[1]

    @cached_property
    def _attended(self) -> Tensor:
        return functional.pad(self.real, (0, padded_length(self.real.shape[1]) - self.real.shape[1]))

    @cached_property
    def _starts(self) -> Tensor:
        return functional.pad(self.real.sum(1).cumsum(0), (1, 0)).int()

    def pack(self, x: Tensor) -> Tensor:
        return x[self.views, self.slots]

    def unpack(self, x: Tensor) -> Tensor:
        """Filler is 0."""
        return self._spread(x, self.real.shape)

    def _spread(self, x: Tensor, shape: torch.Size) -> Tensor:
        return x.new_zeros(*shape, *x.shape[1:]).index_put_((self.views, self.slots), x)

    def attend(self, qkv: Tensor) -> Tensor:
        """From `[N, 3, heads, d]` to `[N, heads, d]`, within each view."""
        if qkv.device.type != "cuda":
            return self.attend_in_turn(qkv)
        # It is flash attention, which a second derivative switches off.
        fits = qkv.dtype.itemsize == 2 and qkv.shape[3] % 8 == 0 and torch.backends.cuda.flash_sdp_enabled()
        kernel = varying_attention(qkv.device) if fits else None
        return self.attend_packed(qkv, kernel) if kernel else self.attend_together(qkv)

    def attend_packed(self, qkv: Tensor, kernel: Callable[..., Tensor]) -> Tensor:
        return kernel(*qkv.unbind(1), self._starts, self._starts, max(self.counts), max(self.counts))

    def attend_together(self, qkv: Tensor) -> Tensor:
        """With filler and a mask."""
        q, k, v = self._spread(qkv, self._attended.shape).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, self._attended[:, None, None])
        return self.pack(attended.transpose(1, 2))

    def attend_in_turn(self, qkv: Tensor) -> Tensor:
        """With a call for each view, which would keep a GPU waiting."""
        views = (view.permute(1, 2, 0, 3)[:, None] for view in qkv.split(self.counts))
        return torch.cat(
            [functional.scaled_dot_product_attention(*parts).squeeze(0).transpose(0, 1) for parts in views]
        )


class Padding:
    """In place of a `Packing` in a captured graph, whose shapes cannot follow the voxels: filler is only masked."""

    def __init__(self, real: Tensor) -> None:
        self.real = real

    def pack(self, x: Tensor) -> Tensor:
        return x

    def unpack(self, x: Tensor) -> Tensor:
        return x * self.real[..., None]

    def attend(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, self.real[:, None, None]).transpose(1, 2)
