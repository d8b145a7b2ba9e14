"""The store: KV that outlives its process, kept in a directory or an S3 bucket that workers share.

Start with `store.py`, which has the public class. From the top layer down, the files are:

    store.py, finder.py     `save` and `load`, and `find`; each returns a `Job` (`jobs.py`)
    saving.py, loading.py   decide which objects to write or read, on the store's threads
    reading.py              matches an object's planes to the caller's pages (`pages.py`)
    staging.py              the buffers between those pages and the medium
    names.py, format.py     what an object is called, and what its bytes are
    medium.py               the interface to `directory.py` (with `quota.py`) and `bucket.py`

`location.py` opens the medium, `stats.py` counts hits and misses, and `inspection.py` implements
the `kvferry store` command.

A page takes this path to the store and back:

    save   `KVStore.save` checks the page list, and queues a `Save`
           `Save.run` names the prompt's objects, and skips those that exist
           `Save._write` copies the page's rows to a staging buffer, and checksums them
           `Medium.write` stores the header, the rows and the checksum as one object
    find   `Finder.find` hashes a prompt into folder names, and `Medium.list` shows what is there
    load   `KVStore.load` checks the page list, and queues a `Load`
           `Load._read` opens each object with `Medium.open`, and checks its header
           `read_rows` fills a staging buffer, copies it into the page, and checks the checksum

Objects hold rows and know nothing of pages, so the reader's page size and ranks may differ from the
writer's.
"""

from kvferry.store.finder import Hit
from kvferry.store.jobs import Job
from kvferry.store.stats import Miss, StoreStats
from kvferry.store.store import KVStore

__all__ = ["Hit", "Job", "KVStore", "Miss", "StoreStats"]
