"""How many of each view's patches hold tissue. The host needs that, and asking a GPU for it in mid-step would stall.

So the feed counts a chunk ahead, in its own thread, and the network finds the answer here.
"""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from neurocl.models.patches import to_patches

_counted = WeakIdKeyDictionary()


def has_tissue(patches: Tensor, among: Tensor | None = None) -> Tensor:
    """`[B, patches]`, or `[B, K]` of those whose indices are `among`."""
    found = (patches.amax(2) != 0) | (patches.amin(2) != 0)
    return found if among is None else found.gather(1, among)


def _owner(volumes: Tensor) -> Tensor:
    return volumes if volumes._base is None else volumes._base


def _question(volumes: Tensor, side: int, among: Tensor | None) -> tuple[object, ...]:
    return volumes.shape, volumes.stride(), volumes.storage_offset(), volumes._version, side, id(among)


def note_counts(volumes: Tensor, side: int, among: Tensor | None, counts: list[int]) -> None:
    # `among` is kept, so that no other tensor gets its id.
    _counted[_owner(volumes)] = _question(volumes, side, among), among, counts


def count_ahead(volumes: Tensor, side: int, among: Tensor | None) -> None:
    note_counts(volumes, side, among, has_tissue(to_patches(volumes, side), among).sum(1).tolist())


def noted_counts(volumes: Tensor, side: int, among: Tensor | None) -> list[int] | None:
    """None unless they were counted for these very voxels."""
    question, _, counts = _counted.get(_owner(volumes), (None, None, None))
    return counts if counts and question == _question(volumes, side, among) else None
