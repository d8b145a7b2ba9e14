"""Starts a router and its workers, and keeps them running.

The router runs in this process, and each worker in a child. Only the children import torch.

Start with `supervisor.py`, which waits for the workers, restarts them and stops them. Its callers
get the workers from `placement.py`, which divides this machine's cores (`cores.py`). If there are
GPUs, a short-lived child (`preparation.py`) first divides them too (`gpus.py`), and loads the
weights that workers share.

`process.py` is the parent's side of a child process, `child.py` is the child's entry point, and
`tasks.py` has the messages between the two. `generate.py` is the client of `kvferry generate`.
"""

from kvferry.serve.launch.placement import place_workers, worker_configs
from kvferry.serve.launch.process import WorkerProcess
from kvferry.serve.launch.supervisor import ManagedWorker, launch, serve

__all__ = ["ManagedWorker", "WorkerProcess", "launch", "place_workers", "serve", "worker_configs"]
