"""Making the shards' scans visible: one atomic write of the index."""

import json
from pathlib import Path
from typing import Any

from neurocl.data.cohort import Cohort
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store.reader import FORMAT_VERSION, INDEX, checksum
from neurocl.data.store.shards import Place, Shards
from neurocl.data.tables.files import write_table
from neurocl.storage.atomic import write_text


def publish(
    out: Path, cohort: Cohort, settings: Preprocessing, shards: Shards, places: list[Place], memory: dict[str, Any]
) -> None:
    """`memory` holds the index's keys that only the next `prepare` reads."""
    places, scans = shards.compacted(places), cohort.scans
    contents, label_values = [], {0}
    for record in map(shards.record, places):
        contents.append(f"{record['checksum']}{record['shape']}")
        label_values.update(record.get("label_values", ()))
    identity = [list(scans[column]) for column in ("subject", "session", "split")]
    described = shards.sealed(places)
    write_table(scans, out / "scans.tsv")
    index = {
        "format_version": FORMAT_VERSION,
        "preprocessing": settings.model_dump(),
        "fingerprint": checksum(json.dumps([settings.spacing, contents, identity]).encode()),
        "label_values": sorted(label_values),
        "label_names": cohort.label_names,
        "shards": described,
        "scans_tsv": checksum((out / "scans.tsv").read_bytes()),
        "scans": {column: list(scans[column]) for column in scans},
        "shard": [name for name, _ in places],
        "line": [line for _, line in places],
    }
    write_text(out / INDEX, json.dumps(index | memory))
    shards.remove_all_but(set(described))
