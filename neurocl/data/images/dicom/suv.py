"""PET in standardised uptake values, by body weight."""

from neurocl.data.images.dicom.files import DicomFile

_DAY = 86400


def _seconds(time: str) -> float:
    digits = time.replace(":", "").partition(".")[0][:6].ljust(6, "0") if time else ""
    return int(digits[:2]) * 3600 + int(digits[2:4]) * 60 + int(digits[4:])


def _factor(files: list[DicomFile]) -> float:
    tags = files[0].tracer
    kilograms, dose = float(tags["PatientWeight"]), float(tags["RadionuclideTotalDose"])
    # Grams and megabecquerels are common slips.
    if not (0 < kilograms < 500 and dose > 1e4 and tags["DecayCorrection"] in ("START", "ADMIN")):
        raise ValueError
    if tags["DecayCorrection"] == "START":
        injected = _seconds(tags["RadiopharmaceuticalStartTime"] or tags["RadiopharmaceuticalStartDateTime"][8:])
        # A series that was reconstructed later has that time, and not the scan's.
        times = filter(None, (tags["SeriesTime"], *(file.tracer["AcquisitionTime"] for file in files)))
        waited, half_life = (
            min((_seconds(time) - injected) % _DAY for time in times),
            float(tags["RadionuclideHalfLife"]),
        )
        # Only the time of day is known, which does not do for a slow decay.
        if half_life > _DAY / 4 or waited > 8 * half_life:
            raise ValueError
        dose *= 0.5 ** (waited / half_life)
    return 1000 * kilograms / dose


def to_suv(files: list[DicomFile], doubts: list[str]) -> float:
    """What the voxels are multiplied by. If the headers do not allow that, it is 1 and a doubt says so."""
    if (units := files[0].tracer["Units"]) == "BQML":
        try:
            return _factor(files)
        except (ValueError, ZeroDivisionError):
            doubts.append("PET in Bq/ml, not SUV, as the weight, the dose or a time is missing or implausible")
    elif units != "GML":
        doubts.append(f"PET in {units or 'unknown units'}, not SUV")
    return 1.0
