"""What the reader of a file format provides, and the checks that all readers share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from neurocl.errors import NeuroclError

MAX_VOXELS = 2**29  # 512 x 512 x 2048
MAX_DECOMPRESSED_BYTES = 4 * 2**30
MAX_SIDE = 8192
MAX_EXTENT_MM = 3000


class UnusableScan(NeuroclError):
    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path, self.reason = str(path), reason


class Volume(NamedTuple):
    array: np.ndarray  # float32 [X, Y, Z] in the file's own axis order
    affine: np.ndarray  # voxels to RAS millimetres


class Header(NamedTuple):
    shape: tuple[int, int, int]
    affine: np.ndarray  # voxels to RAS millimetres
    decode: Callable[[], np.ndarray]  # writable float32 [volumes, X, Y, Z]
    doubts: list[str]
    in_mni_space: bool = False


class Reader(Protocol):
    """A module with these names, listed in `volumes.READERS`. Its functions raise `UnusableScan`."""

    EXTENSION: str  # a regular expression for the ending of a file's name

    def files_of(self, path: Path) -> list[Path]:
        """Every file on whose bytes the image depends."""

    def read_header(self, path: Path, volumes: int) -> Header:
        """Calls `check_layout` and decodes nothing, so that an oversized file is refused cheaply."""


def require_file(path: Path) -> None:
    if path.is_file():
        return
    if path.is_symlink() and not path.exists():
        raise UnusableScan(path, "not fetched: the link has no target (run `datalad get` or `git annex get`)")
    raise UnusableScan(path, "a folder or a device, not an image file" if path.exists() else "file not found")


def check_layout(path: Path, dtype: np.dtype, shape: tuple[int, ...], volumes: int) -> None:
    size = "x".join(map(str, shape))
    # Some writers leave 0 in the dimensions they do not use.
    found, voxels = math.prod(max(1, length) for length in shape[3:]), math.prod(shape[:3])
    if dtype.names:
        raise UnusableScan(path, "RGB colour voxels, not one intensity each")
    if dtype.kind not in "iuf":
        raise UnusableScan(path, "complex voxels" if dtype.kind == "c" else "unsupported voxel type")
    if not shape or min(shape[:3]) < 1:
        raise UnusableScan(path, f"corrupt header: shape {size}")
    if len(shape) < 3 or min(shape[:3]) == 1:
        raise UnusableScan(path, f"a 2D image ({size}), not a volume")
    if found != volumes:
        wanted = "a 4D time series, not one volume" if volumes == 1 else f"{volumes} channels are needed"
        raise UnusableScan(path, f"{wanted}: it holds {found} ({size})")
    if voxels > MAX_VOXELS or max(shape) > MAX_SIDE or voxels * found * dtype.itemsize > MAX_DECOMPRESSED_BYTES:
        limits = f"{MAX_VOXELS:,} voxels, {MAX_SIDE} along an axis, and {MAX_DECOMPRESSED_BYTES >> 30} GiB"
        raise UnusableScan(path, f"too large: the header claims {size} voxels; the limits are {limits}")


def invertible(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.cond(affine[:3, :3]) < 1e6)
