"""Reading one image file to its end, in bounded memory, with a plain reason when it cannot be used."""

import gzip
import math
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from nibabel.freesurfer.mghformat import MGHHeader

from neurocl.errors import NeuroclError

MAX_VOXELS = 2**29  # 512 x 512 x 2048
MAX_DECOMPRESSED_BYTES = 4 * 2**30
MAX_SIDE = 8192
MAX_EXTENT_MM = 3000

EXTENSION = re.compile(r"\.(nii|hdr|img|mgh)(\.gz)?$|\.mgz$", re.IGNORECASE)
_CHUNK = 2**24
_BEST_DEFLATE_RATIO = 1040
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_MNI_CODE = 4


class UnusableScan(NeuroclError):
    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path, self.reason = str(path), reason


class Volume(NamedTuple):
    array: np.ndarray  # float32 [X, Y, Z] in the file's own axis order
    affine: np.ndarray  # voxels to RAS millimetres


@dataclass
class Header:
    shape: tuple[int, int, int]
    volumes: int
    affine: np.ndarray
    dtype: np.dtype
    offset: int
    slope: float
    intercept: float
    in_mni_space: bool
    doubts: list[str]


def read_volume(path: Path | str) -> Volume:
    """The voxels and the affine of a NIfTI, Analyze or MGH file. Raises `UnusableScan`."""
    header = read_header(path)
    return Volume(read_voxels(path, header)[0], header.affine)


def stem(name: str) -> str:
    return EXTENSION.sub("", name)


def files_of(path: Path | str) -> tuple[Path, Path]:
    """The file with the header and the file with the voxels, which differ for a .hdr/.img pair."""
    path = Path(path)
    match = EXTENSION.search(path.name)
    half = (match[1] or "").lower() if match else ""
    if match is None or half not in ("hdr", "img"):
        return path, path
    other, gz = "img" if half == "hdr" else "hdr", match[2] or ""
    endings = [other + gz, other, f"{other}.gz"]
    for ending in endings + [ending.upper() for ending in endings]:
        if os.path.lexists(partner := path.with_name(f"{stem(path.name)}.{ending}")):
            return (path, partner) if half == "hdr" else (partner, path)
    require_file(path)
    raise UnusableScan(path, f"half of a pair: its .{other} file is missing")


def require_file(path: Path) -> None:
    if path.is_file():
        return
    if path.is_symlink() and not path.exists():
        raise UnusableScan(path, "not fetched: the link has no target (run `datalad get` or `git annex get`)")
    raise UnusableScan(path, "a folder or a device, not an image file" if path.exists() else "file not found")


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
        raise UnusableScan(path, "a DICOM file; convert it with dcm2niix")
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


def read_header(path: Path | str, volumes: int = 1) -> Header:
    """What a file says of itself, if that describes `volumes` usable 3D images. Decodes no voxels."""
    header_file, image_file = files_of(path)
    with _opened(header_file) as file:
        raw = _parse(file.read(540), header_file)
    try:
        if isinstance(raw, nib.Nifti1Header) and 3000 <= raw["intent_code"] < 3100:
            raise UnusableScan(path, "a CIFTI file (surface data), not a volume")
        dtype, shape = raw.get_data_dtype(), tuple(int(size) for size in raw.get_data_shape())
        _check_layout(path, dtype, shape, volumes)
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
    if not _invertible(affine):
        raise UnusableScan(path, "corrupt header: the voxel size is zero or not a number")
    extent = (nib.affines.voxel_sizes(affine) * shape[:3]).max()
    if isinstance(raw, nib.Nifti1Header) and (unit := _MM_PER_UNIT.get(int(raw["xyzt_units"]) & 7)):
        if 10 < extent < MAX_EXTENT_MM and not 1 < extent * unit < MAX_EXTENT_MM:
            doubts.append("the header's unit gives an impossible size; read as millimetres")
        else:
            affine[:3], extent = affine[:3] * unit, extent * unit
    if not 1 <= extent <= MAX_EXTENT_MM:
        raise UnusableScan(path, f"spans {extent:.3g} mm (limits: 1 to {MAX_EXTENT_MM}); check voxel size and unit")
    in_mni = isinstance(raw, nib.Nifti1Header) and (raw["sform_code"] or raw["qform_code"]) == _MNI_CODE
    size = shape[0], shape[1], shape[2]
    return Header(size, volumes, affine, dtype, offset, slope or 1.0, intercept or 0.0, bool(in_mni), doubts)


def _check_layout(path: Path | str, dtype: np.dtype, shape: tuple[int, ...], volumes: int) -> None:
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


def _invertible(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.cond(affine[:3, :3]) < 1e6)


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
        valid = [form for form in forms if _invertible(form)]
        if len({np.linalg.det(form) > 0 for form in valid}) > 1:
            doubts.append("qform and sform have opposite handedness, so left and right may be swapped; sform used")
        if valid:
            return np.array(valid[0], float)
    elif path.with_name(f"{stem(path.name)}.mat").is_file():
        with warnings.catch_warnings(action="ignore"):
            return np.array(nib.Spm2AnalyzeImage.from_filename(path).affine, float)
    doubts.append("no orientation codes in the header, so left and right may be swapped; LAS assumed")
    return np.array(raw.get_best_affine() if type(raw) is nib.Spm2AnalyzeHeader else raw.get_base_affine(), float)


def read_voxels(path: Path | str, header: Header) -> np.ndarray:
    """float32 [volumes, X, Y, Z]. Voxels that are not finite become 0 and are counted in `header.doubts`."""
    image_file = files_of(path)[1]
    needed = header.offset + math.prod(header.shape) * header.volumes * header.dtype.itemsize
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
    stored = np.frombuffer(content, header.dtype, offset=header.offset, count=math.prod(header.shape) * header.volumes)
    with np.errstate(all="ignore"):
        array = stored.astype(np.float32, copy=False)
        if (header.slope, header.intercept) != (1, 0):
            zero = -header.intercept / header.slope
            # Writers that scale into signed integers mean one of them as 0; rounding must not lift the background.
            if header.dtype.kind != "f" and abs(zero - round(zero)) < 0.02:
                array = (array - np.float32(round(zero))) * np.float32(header.slope)
            else:
                array = array * np.float32(header.slope) + np.float32(header.intercept)
    if count := int(np.count_nonzero(unknown := ~np.isfinite(array))):
        if count == array.size:
            raise UnusableScan(path, "every voxel is NaN or infinite")
        array[unknown] = 0
        header.doubts.append(f"NaN or infinite voxels filled with 0: {count}")
    return np.moveaxis(array.reshape((*header.shape, header.volumes), order="F"), 3, 0)
