"""The entry point of the launcher's child processes."""

import ctypes
import os
import signal
import socket
import sys

import msgspec

from kvferry.errors import KVFerryError
from kvferry.serve.launch.tasks import Outcome, Prepare, Serve
from kvferry.serve.logs import configure_logging

_PR_SET_PDEATHSIG = 1


def _die_with(parent_pid: int) -> None:
    """Have the kernel do it: that works if the parent is killed, and if this process is stuck."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        sys.exit(1)


def _run(task: Serve | Prepare) -> Outcome:
    if isinstance(task, Prepare):
        from kvferry.serve.launch.preparation import prepare

        configure_logging("loader")
        return prepare(task)

    if task.cores:
        os.sched_setaffinity(0, task.cores)  # before any library starts threads, which inherit it
    from kvferry.serve.worker import run_worker

    configure_logging(task.config.role)
    for fd in task.fds:
        os.set_inheritable(fd, False)
    run_worker(task.config, socket.socket(fileno=task.listener_fd), task.sharing)
    return Outcome()


def main() -> None:
    _die_with(int(sys.argv[1]))
    task = msgspec.json.decode(sys.stdin.buffer.read(), type=Serve | Prepare)
    with open(os.dup(1), "wb") as to_parent:
        os.dup2(2, 1)
        try:
            outcome = _run(task)
        except KVFerryError as error:
            outcome = Outcome(error=str(error))
        to_parent.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
