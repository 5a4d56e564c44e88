"""Reading one image file of any format, with a plain reason when it cannot be used."""

import os
import re
from pathlib import Path

import nibabel as nib
import numpy as np

from neurocl.data.images import dicom, itk, nifti
from neurocl.data.images.dicom.files import is_dicom
from neurocl.data.images.reader import MAX_EXTENT_MM, Header, Reader, UnusableScan, Volume, invertible

READERS: list[Reader] = [nifti, itk, dicom]
EXTENSION = re.compile(f"(?i:{'|'.join(reader.EXTENSION for reader in READERS)})$")


def stem(name: str) -> str:
    return EXTENSION.sub("", name)


def reader_for(path: Path | str) -> Reader:
    """A manifest may name files with any ending; those are DICOM if they say so, and otherwise tried as NIfTI."""
    named = next((reader for reader in READERS if re.search(f"(?i:{reader.EXTENSION})$", str(path))), None)
    return named or (dicom if os.path.isdir(path) or is_dicom(path) else nifti)  # noqa: PTH112


def read_header(path: Path | str, volumes: int = 1) -> Header:
    """What a file says of itself, if that describes `volumes` usable 3D images. Decodes no voxels."""
    header = reader_for(path).read_header(Path(path), volumes)
    if not invertible(header.affine):
        raise UnusableScan(path, "corrupt header: the voxel size is zero or not a number")
    if not 1 <= (extent := (nib.affines.voxel_sizes(header.affine) * header.shape).max()) <= MAX_EXTENT_MM:
        raise UnusableScan(path, f"spans {extent:.3g} mm (limits: 1 to {MAX_EXTENT_MM}); check voxel size and unit")
    return header


def read_voxels(path: Path | str, header: Header) -> np.ndarray:
    """float32 [volumes, X, Y, Z]. Voxels that are not finite become 0 and are counted in `header.doubts`."""
    array = header.decode()
    if count := int(np.count_nonzero(unknown := ~np.isfinite(array))):
        if count == array.size:
            raise UnusableScan(path, "every voxel is NaN or infinite")
        array[unknown] = 0
        header.doubts.append(f"NaN or infinite voxels filled with 0: {count}")
    return array


def read_volume(path: Path | str) -> Volume:
    header = read_header(path)
    return Volume(read_voxels(path, header)[0], header.affine)
