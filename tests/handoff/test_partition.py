"""Two hosts, as network namespaces joined by a veth pair, and a cable that is pulled."""

import ctypes
import os
import secrets
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest

from kvferry.handoff import Cause, Receipt
from kvferry.transport import Address
from tests.handoff.ranks import Rank
from tests.remote import Remote, eventually
from tests.transport.owner import BACKENDS

CLONE_NEWNS, CLONE_NEWNET, MS_REC, MS_PRIVATE = 0x20000, 0x40000000, 0x4000, 0x40000
HOSTS = "10.77.0.1", "10.77.0.2"
KEY = b"the key of both hosts"
TIMEOUT_S, LEASE_S = 2, 4


class Host(Rank):
    def __init__(self, namespace, **options):
        libc = ctypes.CDLL(None)
        with open(f"/run/netns/{namespace}") as file:
            assert libc.setns(file.fileno(), CLONE_NEWNET) == 0
        # UCX finds its devices in /sys, so this process needs a mount of its own.
        assert libc.unshare(CLONE_NEWNS) == 0
        assert libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None) == 0
        assert libc.mount(b"sysfs", b"/sys", b"sysfs", ctypes.c_ulong(0), None) == 0
        os.environ["UCX_NET_DEVICES"], os.environ["UCX_TLS"] = "wire", "tcp"
        super().__init__(key=KEY, timeout_s=TIMEOUT_S, lease_s=LEASE_S, head_dim=512, **options)

    def bytes_received(self):
        with open("/proc/thread-self/net/dev") as file:
            return int(next(line for line in file if "wire" in line).split()[1])


def ip(namespace, command):
    subprocess.run(["ip", "netns", "exec", namespace, *command.split()], check=True)


@pytest.fixture
def namespaces():
    names = [f"kvferry-{secrets.token_hex(4)}" for _ in HOSTS]
    with ExitStack() as stack:
        for name in names:
            has_tools = shutil.which("ip") and shutil.which("tc")
            if not has_tools or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("making network namespaces needs root and iproute2")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        ip(names[0], f"ip link add wire type veth peer name wire netns {names[1]}")
        for name, host in zip(names, HOSTS, strict=True):
            for command in (
                f"address add {host}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                ip(name, f"ip {command}")
        yield names


@pytest.mark.parametrize("transport", BACKENDS[1:3])
def test_a_partition_in_mid_transfer_ends_by_its_deadline_and_heals(namespaces, transport):
    def host(index):
        return Remote(Host, namespaces[index], transport=transport, address=Address(HOSTS[index]))

    with host(0) as source, host(1) as receiver:
        assert receiver.meet(source.endpoint()).transport == transport
        ip(namespaces[0], "tc qdisc add dev wire root tbf rate 40mbit burst 128kb latency 50ms")
        ticket, offer = source.offer(700)  # 23 MB: five seconds at that rate
        before = receiver.bytes_received()
        intake = receiver.fetch(ticket, 700)
        eventually(lambda: receiver.bytes_received() > before + 500_000)
        ip(namespaces[0], "ip link set wire down")
        cut_at = time.monotonic()

        lost = (Cause.TIMEOUT, Cause.PEER_LOST, Cause.COPY_FAILED, Cause.LEASE_EXPIRED)
        assert receiver.outcome(intake, released=False).cause in lost
        assert source.outcome(offer).cause in lost
        assert time.monotonic() - cut_at < 5 * LEASE_S
        ip(namespaces[0], "tc qdisc delete dev wire root")
        ip(namespaces[0], "ip link set wire up")
        receiver.outcome(intake)

        def hands_off():
            for each in (source, receiver):
                each.reset()
            intake = receiver.fetch(source.offer(700, seed=1)[0], 700, seed=1)
            return isinstance(receiver.outcome(intake), Receipt) and receiver.holds(intake)

        eventually(hands_off, 60)
