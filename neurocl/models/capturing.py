"""While a network is captured as a graph, it takes the plain path, which holds for any batch, device and runtime."""

import torch


def is_captured() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()
