"""The memory-mapped store of prepared scans."""

from neurocl.data.store.reader import INDEX, SHARDS, Store, checksum, is_store, open_store

__all__ = ["INDEX", "SHARDS", "Store", "checksum", "is_store", "open_store"]
