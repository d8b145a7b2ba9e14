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
    """Have the kernel kill this process when its parent ends, even if this one is stuck."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # The parent ended before the call above.
        sys.exit(1)


def _run(task: Serve | Prepare) -> Outcome:
    if isinstance(task, Prepare):
        from kvferry.serve.launch.preparation import prepare

        configure_logging("loader")
        return prepare(task)

    if task.cores:
        # This comes before the imports, so that threads that they start inherit the affinity.
        os.sched_setaffinity(0, task.cores)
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
        os.dup2(2, 1)  # Whatever libraries print must not get into the reply.
        try:
            outcome = _run(task)
        except KVFerryError as error:
            outcome = Outcome(error=str(error))
        to_parent.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main()
