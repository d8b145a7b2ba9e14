"""The transport that moves bytes with NIXL and UCX, over RDMA if there is a card for it.

Start with `initiator.py`, the side that starts transfers. `target.py` is the side that owns the
memory. Both call NIXL through `library.py`, and gather small pieces in the slots of `staging.py`.
"""
