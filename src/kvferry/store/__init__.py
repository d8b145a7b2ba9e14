"""The store: KV that outlives its process, kept in a directory or an S3 bucket that workers share.

Start with `store.py`, which has the public class. From the top layer down, the files are:

    store.py                           `KVStore`, which checks each call and returns a `Job`
    finder.py, saving.py, loading.py   one lookup, save or load, on the store's threads
    reading.py                         matches an object's planes to the caller's pages (`pages.py`)
    staging.py                         the buffers between those pages and the medium
    names.py, format.py                what an object is called, and what its bytes are
    medium.py                          the interface to `directory.py` and `bucket.py`

`jobs.py` lets a caller give up on a job at any moment, `write_tracker.py` keeps saves from
repeating each other, and `stats.py` counts hits and misses. `location.py` opens the medium,
`quota.py` limits a directory's size, and `inspection.py` implements the `kvferry store` command.

A page takes this path to the store and back:

    save   `KVStore.save` checks the page list, and queues a `Save`
           `Save.run` names the prompt's objects, and skips those that exist
           `Save._write` streams the page's rows through a staging buffer, and checksums them
           `Medium.write` stores that stream as one object
    find   `Finder.find` hashes a prompt into folder names, and `Medium.list` shows what is there
    load   `KVStore.load` checks the page list, and queues a `Load`
           `Load._read_shard` opens each object with `Medium.open`, and checks its header
           `read_batches` fills a staging buffer, and `Batch.copy` copies its rows into the page
           `check_end` compares the checksum of that copy with the stored one

Objects hold rows and know nothing of pages, so the reader's page size and ranks may differ from the
writer's.
"""

from kvferry.store.finder import Hit
from kvferry.store.jobs import Job
from kvferry.store.stats import Miss, StoreStats
from kvferry.store.store import KVStore

__all__ = ["Hit", "Job", "KVStore", "Miss", "StoreStats"]
