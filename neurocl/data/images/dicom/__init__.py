"""A DICOM series, named by its folder or, where that holds several, by one of its files.

pydicom reads the headers, which place each frame, and SimpleITK decodes the pixels.
"""

from functools import partial
from pathlib import Path

import numpy as np

from neurocl.data.images import itk
from neurocl.data.images.dicom.files import DicomFile, dicom_files, series_in
from neurocl.data.images.dicom.stacking import Frame, stack
from neurocl.data.images.dicom.suv import to_suv
from neurocl.data.images.reader import Header, UnusableScan, check_layout, require_file
from neurocl.errors import some

EXTENSION = r"\.(?:dcm|ima|dicom)"
_NOT_SCANS = {"SEG": "a DICOM segmentation object", "RTDOSE": "a dose map"}


def _series(path: Path) -> list[DicomFile]:
    if not path.is_dir():
        require_file(path)
    found = series_in(path if path.is_dir() else path.parent)
    if not path.is_dir():
        found = [series for series in found if any(file.path == path for file in series)]
    elif len(found) > 1:
        found = [series for series in found if not series[0].left_out] or found
    if len(found) > 1:
        names = some(series[0].description for series in found)
        raise UnusableScan(path, f"a folder of {len(found)} DICOM series ({names}); name a file of the one to use")
    if not found:
        raise UnusableScan(
            path, "a folder with no DICOM image in it" if path.is_dir() else "not a readable DICOM image"
        )
    return found[0]


def files_of(path: Path) -> list[Path]:
    return (dicom_files(path) if path.is_dir() else None) or [file.path for file in _series(path)]


def _decode(frames: list[Frame], shape: tuple[int, int], scale: float) -> np.ndarray:
    volume, source = np.empty((len(frames), *shape[::-1]), np.float32), None
    for place, (file, index) in sorted(enumerate(frames), key=lambda item: item[1].file.path):
        if file is not source:
            with itk.reading(file.path) as reader:
                reader.SetImageIO("GDCMImageIO")
                pixels, source = itk.voxels_of(reader).reshape(-1, *shape[::-1]), file
        # SimpleITK rescales every frame as the file's first.
        first, own = file.planes[0], file.planes[index]
        is_same = (first.slope, first.intercept) == (own.slope, own.intercept)
        volume[place] = (
            pixels[index] if is_same else (pixels[index] - first.intercept) * own.slope / first.slope + own.intercept
        )
    return (volume * np.float32(scale)).T[None]


def read_header(path: Path, volumes: int) -> Header:
    files = _series(path)
    first = files[0]
    if first.modality in _NOT_SCANS:
        raise UnusableScan(path, f"{_NOT_SCANS[first.modality]}, which is not read; save it as NIfTI or NRRD")
    if "MOSAIC" in first.kinds:
        raise UnusableScan(path, "a mosaic, as of a time series or a diffusion scan, not one volume")
    if first.is_colour:
        raise UnusableScan(path, "RGB colour voxels, not one intensity each")
    try:
        frames, affine, doubts = stack(files)
    except ValueError as error:
        raise UnusableScan(path, str(error)) from None
    shape = (*first.shape, len(frames))
    check_layout(path, np.dtype(np.float32), shape, volumes)
    scale = to_suv(files, doubts) if first.modality == "PT" else 1.0
    return Header(shape, itk.LPS_TO_RAS @ affine, partial(_decode, frames, first.shape, scale), doubts)
