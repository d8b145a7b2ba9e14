"""The `Prepare` task, which a child process runs before any worker starts."""

import logging
import socket
from collections import Counter

import torch
from msgspec.structs import replace

from kvferry.engine.model import inspect_model
from kvferry.engine.model.loading import share_weights
from kvferry.memory import Device
from kvferry.memory.allocate import pick_device
from kvferry.serve.launch.gpus import divide_gpus
from kvferry.serve.launch.tasks import Outcome, Prepare
from kvferry.serve.worker.loading import scheduler_limits

log = logging.getLogger(__name__)


def prepare(task: Prepare) -> Outcome:
    """Assign devices, and load shared weights. A worker that is alone on a device loads its own."""
    first = task.configs[0]
    device = pick_device(first.device)
    if not (device.is_cuda or task.share_on_cpu):
        return Outcome(configs=task.configs)
    facts = inspect_model(first.model, device, first.dtype)
    scheduler_limits(first, facts, device)  # Refuse a bad limit before the long load.
    if device.is_cuda:
        indices = [device.index] if ":" in first.device else range(torch.cuda.device_count())
        free_bytes = {Device("cuda", index): torch.cuda.mem_get_info(index)[0] for index in indices}
        configs = divide_gpus(task.configs, facts, free_bytes)
    else:
        configs = [replace(config, device=str(device)) for config in task.configs]

    weights = []
    with socket.socket(fileno=task.reply_fd) as launcher:
        for name, num_workers in Counter(config.device for config in configs).items():
            if num_workers > 1:
                log.info("loading the weights that %d workers share on %s", num_workers, name)
                weights.append(share_weights(facts, Device.parse(name), first.load_format))
                socket.send_fds(launcher, [b"\0"], [weights[-1].fd])
    return Outcome(configs=configs, weights=weights)
