"""A store may be the last copy of its scans, so an update does not let them go lightly."""

from collections.abc import Mapping
from pathlib import Path

from neurocl.data.prepare.decoding import Decoded
from neurocl.errors import NeuroclError, counted, some

# Deleting a few bad files is the usual way to take them out of a store.
_FEW, _SMALL_SHARE = 10, 0.01


def refuse_great_loss(stored: Mapping[str, str], decoded: Decoded, out: Path) -> None:
    """`stored` has the source's path of each scan of the earlier store, by digest; empty where it is unknown."""
    digests, paths = set(decoded.digests), set(decoded.cohort.scans["path"])
    lost = [path for digest, path in stored.items() if digest not in digests and path not in paths]
    unusable = {path for path, _ in decoded.cohort.excluded}
    last_copies = [path for path in lost if path in unusable or not (path and Path(path).exists())]
    if len(lost) > len(stored) / 2 or len(last_copies) > max(_FEW, _SMALL_SHARE * len(stored)):
        named = f" ({some(filter(None, last_copies or lost), 3)})" * any(lost)
        raise NeuroclError(
            f"{out} would lose {len(lost):,} of its {counted(len(stored), 'scan')}{named}, "
            f"{len(last_copies):,} of them with no usable source left. Its scans are unchanged. Restore the sources "
            "and give the same options as before, or choose another --out. To drop those scans, add --overwrite."
        )
