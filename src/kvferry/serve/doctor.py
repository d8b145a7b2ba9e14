"""`kvferry doctor`: checks this machine, or a pair of workers, by making real KV copies."""

import asyncio
import itertools
import resource
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import aiohttp
import msgspec
from msgspec import Struct
from rich.console import Console
from rich.text import Text

from kvferry.errors import KVFerryError
from kvferry.handoff import Link, Transceiver
from kvferry.memory import HOST, Device, KVMemory, LayerGroup, cuda, granularity, make_pool
from kvferry.serve.api import Status
from kvferry.transport import load_key
from kvferry.transport.key import derive_token

_MIN_OPEN_FILES = 4096
_MEET_TIMEOUT_S = 120


class Finding(Struct, frozen=True):
    verdict: Literal["ok", "note", "problem"]
    """A `note` reports the lack of something that only some deployments need."""
    subject: str
    detail: str
    advice: str = ""
    """What the user can do about a note or a problem."""


def run_doctor(urls: Sequence[str], key_file: str | None) -> bool:
    """Check two workers, or this machine if `urls` is empty. Return False after any problem."""
    if len(urls) not in (0, 2):
        raise KVFerryError(f"give a prefill and a decode worker's URL, or none, not {len(urls)}")
    key = load_key(key_file)
    findings = [asyncio.run(check_workers(urls[0], urls[1], key))] if urls else check_machine(key)
    console, is_well = Console(highlight=False, soft_wrap=True), True
    colours = {"ok": "green", "note": "yellow", "problem": "red"}
    for finding in findings:
        verdict = (f"{finding.verdict:8}", colours[finding.verdict])
        console.print(Text.assemble(verdict, (f"{finding.subject}: ", "bold"), finding.detail))
        if finding.advice:
            console.print(Text(f"{'':8}{finding.advice}"))
        is_well &= finding.verdict != "problem"
    return is_well


def check_machine(key: bytes) -> Iterator[Finding]:
    yield from _check_gpus(key)
    advice = "Allow memfd_create and Unix sockets, or use --transport tcp."
    yield _check_copy("shared memory", "local", HOST, HOST, key, advice)
    yield _check_copy("TCP", "tcp", HOST, HOST, key, "Bring up the loopback interface.")
    nixl = _check_copy("NIXL", "nixl", HOST, HOST, key, "Only RDMA between hosts needs it.")
    yield nixl if nixl.verdict == "ok" else msgspec.structs.replace(nixl, verdict="note")
    yield from _check_limits()


async def check_workers(prefill_url: str, decode_url: str, key: bytes) -> Finding:
    """Have the decode worker meet the prefill worker, as a router would."""
    subject = f"{prefill_url} to {decode_url}"
    headers = {"Authorization": f"Bearer {derive_token(key, 'admin')}"}
    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_MEET_TIMEOUT_S)) as session:
            endpoint = await _endpoint_of(session, prefill_url)
            await _endpoint_of(session, decode_url)
            url, body = f"{decode_url.rstrip('/')}/peers/meet", {"endpoint": endpoint}
            async with session.post(url, json=body, headers=headers) as response:
                if response.status == 401:
                    raise KVFerryError("wrong key: give the doctor the workers' --key-file")
                if not response.ok:
                    raise KVFerryError((await response.json())["error"]["message"])
                link = msgspec.json.decode(await response.read(), type=Link)
    except (KVFerryError, aiohttp.ClientError, TimeoutError, msgspec.MsgspecError) as error:
        advice = "Both must be ready, with one model, dtype and key, and reach each other's ports."
        return Finding("problem", subject, str(error) or "no answer in time", advice)
    return Finding("ok", subject, f"{_describe(link)} ({link.reason})")


async def _endpoint_of(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url.rstrip('/')}/status", raise_for_status=True) as response:
        workers = msgspec.json.decode(await response.read(), type=Status).workers
    if len(workers) != 1:
        raise KVFerryError(f"{url} is a router: give a worker's URL, from its /status")
    if not workers[0].ready or workers[0].endpoint is None:
        raise KVFerryError(f"{url} is not ready to hand off: it is {workers[0].stage}")
    return workers[0].endpoint


def _check_gpus(key: bytes) -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        has_driver = Path("/dev/nvidiactl").exists()
        if has_driver:
            detail = f"there is an NVIDIA driver, but torch {torch.__version__} cannot use it"
            yield Finding("problem", "GPU", detail, "Install a CUDA build that suits the driver.")
        else:
            advice = "For a GPU, install the NVIDIA driver; in a container, pass --gpus all."
            yield Finding("note", "GPU", "none found, so no VMM; models run on the CPU", advice)
        return
    gpus = [Device("cuda", index) for index in range(torch.cuda.device_count())]
    for gpu in gpus:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(gpu.index))
        name = torch.cuda.get_device_name(gpu.index)
        yield Finding("ok", f"GPU {gpu}", f"{name}, {free:.0f} of {total:.0f} GiB free")
        try:
            with _memory(gpu):
                detail = f"chunks of {granularity(gpu) >> 20} MiB on {cuda.device_uuid(gpu.index)}"
            yield Finding("ok", f"VMM {gpu}", detail)
        except KVFerryError as error:
            advice = "It needs free memory, and a driver with virtual memory management."
            yield Finding("problem", f"VMM {gpu}", str(error), advice)
    advice = "Without peer access (see nvidia-smi topo -p2p r), KV goes through the host."
    for source, receiver in itertools.product(gpus, gpus):
        yield _check_copy(f"{source} to {receiver}", "local", source, receiver, key, advice)


def _check_copy(
    subject: str, transport: str, source: Device, receiver: Device, key: bytes, advice: str
) -> Finding:
    """Have two transceivers in this process meet, which makes and times a verified copy."""
    try:
        with ExitStack() as stack:
            theirs, ours = (
                stack.enter_context(
                    Transceiver(
                        stack.enter_context(_memory(device)), "", transport=transport, key=key
                    )
                )
                for device in (source, receiver)
            )
            link = ours.meet(theirs.endpoint)
    except (KVFerryError, OSError) as error:
        return Finding("problem", subject, str(error), advice)
    # After a semicolon, the reason lists the ways in which the copy took a slower path.
    _, _, detours = link.reason.partition("; ")
    if detours:
        return Finding("problem", subject, f"{_describe(link)}, {detours}", advice)
    return Finding("ok", subject, _describe(link))


def _check_limits() -> Iterator[Finding]:
    # Servers raise their soft limit to the hard one, so only that matters.
    _, open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= open_files < _MIN_OPEN_FILES:
        detail = f"{open_files}; each client and peer takes one, as does a GPU chunk being shared"
        advice = f"Have the hard limit (ulimit -Hn) raised to {_MIN_OPEN_FILES * 16}"
        yield Finding("note", "open files", detail, advice)
    else:
        yield Finding("ok", "open files", str(open_files))

    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if locked == resource.RLIM_INFINITY:
        yield Finding("ok", "locked memory", "unlimited")
    else:
        advice = "RDMA from host memory needs: ulimit -l unlimited"
        yield Finding("note", "locked memory", f"{locked >> 10} KiB", advice)

    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    if yama.exists() and (scope := int(yama.read_text())):
        detail = f"ptrace_scope is {scope}, so other engines' host tensors go through a socket"
        yield Finding("note", "Yama", detail, "To read them directly: kernel.yama.ptrace_scope=0")


@contextmanager
def _memory(device: Device) -> Iterator[KVMemory]:
    group = LayerGroup(layers=(0,), num_heads=1, head_dim=128, dtype="bfloat16")
    with make_pool(device, granularity(device), granularity(device)) as pool:
        pool.resize(1)
        yield KVMemory.from_pools([group], [pool], tokens_per_page=1)


def _describe(link: Link) -> str:
    return f"a verified 16 MiB copy by {link.transport} ran at {link.bytes_per_s / 1e9:.1f} GB/s"
