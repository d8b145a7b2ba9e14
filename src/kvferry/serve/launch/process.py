"""Child processes that do one task each, and cannot outlive this process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from asyncio.subprocess import PIPE, Process

import msgspec

from kvferry.errors import KVFerryError
from kvferry.memory.shared import SharedTensors
from kvferry.serve.api import listen, url_of
from kvferry.serve.config import WorkerConfig
from kvferry.serve.launch.cores import CoreShare
from kvferry.serve.launch.tasks import Outcome, Prepare, Serve
from kvferry.serve.sharing import Sharing


class WorkerProcess:
    """A `ManagedWorker` that is a child of this process. It gets a new port each time it starts."""

    def __init__(
        self,
        config: WorkerConfig,
        share: CoreShare,
        host: str = "127.0.0.1",
        sharing: Sharing | None = None,
    ) -> None:
        self.role = config.role
        self._config = msgspec.structs.replace(config, threads=config.threads or share.num_threads)
        fits_its_cores = (config.threads or 0) <= share.num_threads
        self._cores = share.cores if fits_its_cores else None
        self._host = host
        self._sharing = sharing
        self._process: Process | None = None

    async def start(self) -> str:
        # The parent closes its copy of the socket, so connections are refused if the child dies.
        with listen(self._host, 0) as listener:
            task = Serve(self._config, listener.fileno(), self._cores, self._sharing)
            threads = {"OMP_NUM_THREADS": str(self._config.threads)}
            self._process = await _spawn(task, threads, task.fds)
            return url_of(listener)

    async def wait(self) -> str:
        assert self._process is not None
        outcome = await _outcome(self._process)
        return outcome.error or f"the {self.role} worker {_describe_exit(self._process)}"

    async def stop(self) -> None:
        if self._process is not None:
            await _stop(self._process)


async def prepare_devices(
    configs: list[WorkerConfig], share_on_cpu: bool
) -> tuple[list[WorkerConfig], dict[str, SharedTensors]]:
    """Run a `Prepare` task in a child, because a CUDA context made here would never be freed.

    Returns the workers' settings, and the shared weights by device. The weights' file descriptors
    stay open until this process exits, so the weights stay loaded even if every worker dies.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        task = Prepare(configs, share_on_cpu, theirs.fileno())
        process = await _spawn(task, {}, [theirs.fileno()])
        try:
            outcome = await _outcome(process)
        finally:
            await _stop(process)
        if not outcome.configs:
            cause = f"the process that prepares the GPUs {_describe_exit(process)}"
            raise KVFerryError(outcome.error or cause)
        weights = {str(each.device): _received(each, ours) for each in outcome.weights}
    return outcome.configs, weights


def _received(weights: SharedTensors, channel: socket.socket) -> SharedTensors:
    """Receive the file descriptor that the child has sent, and return the weights with it."""
    _, fds, _, _ = socket.recv_fds(channel, 1, 1)
    if not fds:
        raise KVFerryError("cannot keep the shared weights: too many files are open")
    os.set_inheritable(fds[0], False)
    return msgspec.structs.replace(weights, fd=fds[0])


async def _spawn(task: Serve | Prepare, env: dict[str, str], fds: list[int]) -> Process:
    # In a new session the child does not get the terminal's Ctrl-C: the launcher stops it instead.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "kvferry.serve.launch.child", str(os.getpid())),
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | env,
        pass_fds=fds,
        start_new_session=True,
    )
    assert process.stdin is not None
    # The task contains the API key, so it must not be on the command line.
    process.stdin.write(msgspec.json.encode(task))
    process.stdin.close()
    return process


async def _outcome(process: Process) -> Outcome:
    assert process.stdout is not None
    data = await process.stdout.read()
    await process.wait()
    return msgspec.json.decode(data, type=Outcome) if data else Outcome()


async def _stop(process: Process) -> None:
    """Send SIGKILL, which also ends a worker that is loading or stuck. Any draining is over."""
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


def _describe_exit(process: Process) -> str:
    code = process.returncode or 0
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL, which the kernel also sends when memory runs out)"
    return f"died of {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
