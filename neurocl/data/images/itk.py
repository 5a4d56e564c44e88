"""NRRD and MetaImage, through SimpleITK; and the way between its images and volumes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from neurocl.data.images.reader import Header, UnusableScan, check_layout, require_file
from neurocl.system.extras import require_extra

EXTENSION = r"\.(?:nrrd|nhdr|mha|mhd)"
# ITK's and DICOM's axes point left and backwards.
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile *=) *(.+?)\s*$", re.MULTILINE)
_HEADER_BYTES = 1 << 16


@contextmanager
def reading(path: Path | str) -> Iterator[Any]:
    """SimpleITK's reader of that file."""
    require_extra("formats", "Reading DICOM, NRRD or MetaImage")
    import SimpleITK

    if not str(path).isprintable():
        raise UnusableScan(path, "its path is not valid text, which this format's reader needs; rename it")
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        yield reader
    except RuntimeError as error:
        cause = re.sub(r".*(ERROR: |\(0x\w+\): )", "", str(error).strip().splitlines()[-1])
        raise UnusableScan(path, f"corrupt or truncated ({cause[:120]})") from None


def voxels_of(reader: Any) -> np.ndarray:
    """Float32, with the slowest axis first and any components last."""
    import SimpleITK

    return SimpleITK.GetArrayFromImage(reader.Execute()).astype(np.float32)


def _head(path: Path) -> bytes:
    require_file(path)
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def files_of(path: Path) -> list[Path]:
    named = _DATA_FILE.search(_head(path))
    if not named or named[1].upper() == b"LOCAL":
        return [path]
    if not (data := path.parent / named[1].decode(errors="replace")).is_file():
        raise UnusableScan(path, f"its voxels should be in {data.name}, which is not there as one file")
    return [path, data]


def _decode(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    with reading(path) as reader:
        array = voxels_of(reader)
        components = reader.GetNumberOfComponents() > 1
    return np.moveaxis(array, -1, 0).swapaxes(1, 3) if components else array.reshape(-1, *shape[::-1]).swapaxes(1, 3)


def read_header(path: Path, volumes: int) -> Header:
    files_of(path)
    with reading(path) as reader:
        reader.ReadImageInformation()
    import SimpleITK

    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    is_complex = "complex" in SimpleITK.GetPixelIDValueAsString(reader.GetPixelID())
    check_layout(
        path, np.dtype(np.complex64 if is_complex else np.float32), size + (components,) * (len(size) > 2), volumes
    )
    axes = np.reshape(reader.GetDirection(), (len(size), -1))[:3, :3] * reader.GetSpacing()[:3]
    is_placed = re.search(rb"^(space directions:|TransformMatrix|Rotation|Orientation)", _head(path), re.MULTILINE)
    doubts = [] if is_placed else ["no orientation in the header, so left and right may be swapped; LPS assumed"]
    affine = LPS_TO_RAS @ nib.affines.from_matvec(axes, reader.GetOrigin()[:3])
    return Header(size[:3], affine, partial(_decode, path, size[:3]), doubts)
