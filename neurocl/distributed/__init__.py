"""Collectives that also work in a single process. Public: `gather_with_grad`."""

from neurocl.distributed.gather import gather_with_grad

__all__ = ["gather_with_grad"]
