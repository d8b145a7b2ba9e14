"""Start a router and its workers, and keep them running. Only child processes import torch."""

from kvferry.serve.launch.placement import place_workers, worker_configs
from kvferry.serve.launch.process import WorkerProcess
from kvferry.serve.launch.supervisor import ManagedWorker, launch, serve

__all__ = ["ManagedWorker", "WorkerProcess", "launch", "place_workers", "serve", "worker_configs"]
