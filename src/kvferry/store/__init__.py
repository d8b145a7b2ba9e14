"""KV that outlives its process: a verified store in a directory or an S3 bucket."""

from kvferry.store.finder import Hit
from kvferry.store.jobs import Job
from kvferry.store.store import KVStore
from kvferry.store.tally import Miss, StoreStats

__all__ = ["Hit", "Job", "KVStore", "Miss", "StoreStats"]
