"""The memory-mapped store of prepared scans."""

from neurocl.data.store.index import INDEX, SHARDS, checksum, is_store
from neurocl.data.store.reader import Store, open_store

__all__ = ["INDEX", "SHARDS", "Store", "checksum", "is_store", "open_store"]
