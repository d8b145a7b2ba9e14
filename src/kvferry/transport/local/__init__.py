"""The transport for peers on one host: it maps their memory, and copies with one kernel.

Start with `LocalPeer`, the side that imports memory and copies. `LocalBackend` is the owner's side,
which exports it. Through the `Board`, an importer checks the owner's state without a message.
"""
