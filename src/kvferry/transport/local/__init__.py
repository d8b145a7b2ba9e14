"""The transport for peers on one host: it maps their memory, and copies with one kernel.

Start with `importer.py`, the side that maps a peer's memory and copies. `exporter.py` is the side
that owns the memory. Through `board.py`, an importer checks the owner's state without a message.
"""
