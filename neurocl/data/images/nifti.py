"""NIfTI and its kin Analyze and MGH: a header, then a block of voxels. The content tells them apart."""

import gzip
import math
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader

from neurocl.data.images.reader import MAX_EXTENT_MM, Header, UnusableScan, check_layout, invertible, require_file

EXTENSION = r"\.(?:(?:nii|hdr|img|mgh)(?:\.gz)?|mgz)"
_HALF_OF_PAIR = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE)
_CHUNK = 2**24
_BEST_DEFLATE_RATIO = 1040
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_MNI_CODE = 4


def _pair(path: Path) -> tuple[Path, Path]:
    """The file with the header and the file with the voxels, which differ for a .hdr/.img pair."""
    if not (match := _HALF_OF_PAIR.fullmatch(path.name)):
        return path, path
    other, gz = "img" if match[2].lower() == "hdr" else "hdr", match[3] or ""
    endings = [other + gz, other, f"{other}.gz"]
    for ending in endings + [ending.upper() for ending in endings]:
        if os.path.lexists(partner := path.with_name(f"{match[1]}.{ending}")):
            return (path, partner) if other == "img" else (partner, path)
    require_file(path)
    raise UnusableScan(path, f"half of a pair: its .{other} file is missing")


def files_of(path: Path) -> list[Path]:
    header, image = _pair(path)
    return [header] if header == image else [header, image, *filter(Path.is_file, [header.with_suffix(".mat")])]


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    """Goes by content, because browsers and people unzip and rename files."""
    try:
        require_file(path)
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except EOFError:
        raise UnusableScan(path, "truncated: the compressed data ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UnusableScan(path, f"corrupt compressed data ({error})") from None
    except OSError as error:
        raise UnusableScan(path, f"cannot be read: {error.strerror or error}") from None


def _parse(block: bytes, path: Path) -> Any:
    if not block:
        raise UnusableScan(path, "empty file")
    if block.startswith((b"version https://git-lfs", b"/annex/objects")):
        raise UnusableScan(path, "not fetched: a pointer file (run `git lfs pull` or `datalad get`)")
    if block[128:132] == b"DICM":
        raise UnusableScan(path, "a DICOM file under the name of another format; end its name in .dcm")
    sizes = {int.from_bytes(block[:4], "little"), int.from_bytes(block[:4], "big")}
    size = 348 if 348 in sizes else 540 if 540 in sizes else 284 if block.startswith(b"\0\0\0\1") else 0
    if not size:
        raise UnusableScan(path, "not a NIfTI, Analyze or MGH image")
    if len(block) < size:
        raise UnusableScan(path, "truncated within its header")
    if size == 284:
        return MGHHeader(block[:90], check=False)
    if size == 540:
        return nib.Nifti2Header(block[:size], check=False)
    kind = nib.Nifti1Header if block[344:347] in (b"n+1", b"ni1") else nib.Spm2AnalyzeHeader
    return kind(block[:size], check=False)


def read_header(path: Path, volumes: int) -> Header:
    header_file, image_file = _pair(path)
    with _opened(header_file) as file:
        raw = _parse(file.read(540), header_file)
    try:
        if isinstance(raw, nib.Nifti1Header) and 3000 <= raw["intent_code"] < 3100:
            raise UnusableScan(path, "a CIFTI file (surface data), not a volume")
        dtype, shape = raw.get_data_dtype(), tuple(int(size) for size in raw.get_data_shape())
        check_layout(path, dtype, shape, volumes)
        slope, intercept = raw.get_slope_inter()
        offset = int(raw.get_data_offset())
        if header_file == image_file and not isinstance(raw, MGHHeader):
            offset = max(offset, raw.sizeof_hdr + 4)
        if not 0 <= offset <= _CHUNK * 16:
            raise ValueError(f"data offset {offset}")
        doubts: list[str] = []
        affine = _affine(raw, header_file, doubts)
    except UnusableScan:
        raise
    except Exception as error:  # nibabel raises many kinds for a bad field
        raise UnusableScan(path, f"corrupt header ({type(error).__name__}: {error})") from None
    extent = (nib.affines.voxel_sizes(affine) * shape[:3]).max()
    if isinstance(raw, nib.Nifti1Header) and (unit := _MM_PER_UNIT.get(int(raw["xyzt_units"]) & 7)):
        if 10 < extent < MAX_EXTENT_MM and not 1 < extent * unit < MAX_EXTENT_MM:
            doubts.append("the header's unit gives an impossible size; read as millimetres")
        else:
            affine[:3] *= unit
    in_mni = isinstance(raw, nib.Nifti1Header) and (raw["sform_code"] or raw["qform_code"]) == _MNI_CODE
    size = shape[0], shape[1], shape[2]
    decode = partial(_decode, path, (*size, volumes), dtype, offset, slope or 1.0, intercept or 0.0)
    return Header(size, affine, decode, doubts, bool(in_mni))


def _affine(raw: Any, path: Path, doubts: list[str]) -> np.ndarray:
    if isinstance(raw, MGHHeader):
        return np.array(raw.get_affine(), float)
    raw["pixdim"][1:4] = np.abs(raw["pixdim"][1:4])
    if isinstance(raw, nib.Nifti1Header):
        raw["pixdim"][0] = -1 if raw["pixdim"][0] < 0 else 1
        forms = [raw.get_sform()] if raw["sform_code"] > 0 else []
        if raw["qform_code"] > 0:
            try:
                forms.append(raw.get_qform())
            except ValueError:
                forms.append(np.zeros((4, 4)))
        valid = [form for form in forms if invertible(form)]
        if len({np.linalg.det(form) > 0 for form in valid}) > 1:
            doubts.append("qform and sform have opposite handedness, so left and right may be swapped; sform used")
        if valid:
            return np.array(valid[0], float)
    elif path.with_name(re.sub(f"(?i){EXTENSION}$", "", path.name) + ".mat").is_file():
        with warnings.catch_warnings(action="ignore"):
            return np.array(nib.Spm2AnalyzeImage.from_filename(path).affine, float)
    doubts.append("no orientation codes in the header, so left and right may be swapped; LAS assumed")
    return np.array(raw.get_best_affine() if type(raw) is nib.Spm2AnalyzeHeader else raw.get_base_affine(), float)


def _decode(path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int, slope: float, shift: float) -> np.ndarray:
    image_file, needed = _pair(path)[1], offset + math.prod(shape) * dtype.itemsize
    with _opened(image_file) as file:
        ratio = _BEST_DEFLATE_RATIO if isinstance(file, gzip.GzipFile) else 1
        if needed > (size := image_file.stat().st_size) * ratio:
            raise UnusableScan(path, f"truncated: the header promises {needed:,} bytes and the file has {size:,}")
        content = bytearray()
        while chunk := file.read(min(_CHUNK, needed - len(content))):
            content += chunk
        if len(content) < needed:
            raise UnusableScan(path, f"truncated: {len(content):,} of {needed:,} bytes")
        # gzip compares its checksum only at the end of the stream.
        if ratio > 1 and len(file.read(_CHUNK)) == _CHUNK:
            raise UnusableScan(path, "corrupt: far more data than the header describes")
    stored = np.frombuffer(content, dtype, offset=offset, count=math.prod(shape))
    with np.errstate(all="ignore"):
        array = stored.astype(np.float32, copy=False)
        if (slope, shift) != (1, 0):
            zero = -shift / slope
            # Writers that scale into signed integers mean one of them as 0; rounding must not lift the background.
            if dtype.kind != "f" and abs(zero - round(zero)) < 0.02:
                array = (array - np.float32(round(zero))) * np.float32(slope)
            else:
                array = array * np.float32(slope) + np.float32(shift)
    return np.moveaxis(array.reshape(shape, order="F"), 3, 0)
