"""What outlives a process still reads. The files in formats/ never change: new versions add one."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from kvferry.cli.serve import PER_WORKER, Address, Shape
from kvferry.cli.settings import with_settings
from kvferry.handoff import Cause, Failure, Link, Payload, Prompt
from kvferry.handoff import messages as control
from kvferry.handoff.rows import Grid, Runs
from kvferry.handoff.ticket import Endpoint, Ticket, model_digest
from kvferry.memory import HOST, Device, LayerGroup, PageLayout
from kvferry.memory.copier import Copier
from kvferry.serve.config import WorkerConfig
from kvferry.serve.router.config import RouterConfig
from kvferry.transport import AgentDesc, VramRegionInfo, VramRegionMap
from kvferry.transport import messages as data
from kvferry.transport.channel import frame
from kvferry.transport.geometry import Backing, Extent, Geometry

FORMATS = Path(__file__).with_name("formats")
ID, GPU = bytes(range(16)), Device("cuda", 1)
GROUP = LayerGroup(layers=(2, 3), num_heads=2, head_dim=4, dtype="float32", window=8, first_head=2)

KEY = b"a key that guards nothing"
TICKET = Ticket(
    ID,
    model_digest("model"),
    Prompt([1, 2, 3], salt="tenant", adapter=7).digest(),
    3,
    (Endpoint("10.0.0.1", 4000, ID), Endpoint("::1", 4003, ID)),
)
CARD = data.Card(version=1, backend="tcp", life=ID, host="10.0.0.1", port=4001, generation=2)
REGIONS = VramRegionMap([VramRegionInfo(0x600000, 0x1200000, 0x600000)])
GEOMETRY = Geometry(2, (Extent(GPU, 64, 128),), (Backing(GPU, 64, 64, 32, (5, 6), 256),))

MESSAGES = {
    "to-source": (
        control.TO_SOURCE,
        [
            control.Claim(1, ID, 0, 2),
            control.Want(1, 16, (control.Planes(0, b"\1\0\0\0"),)),
            control.Done(1, 4096),
            control.Abort(1, Failure(Cause.LEASE_EXPIRED, "why")),
            control.Decline(ID),
            control.Renew(),
            control.Linked(Link("local", "why", 1e9)),
            control.Try("nixl"),
        ],
    ),
    "to-receiver": (
        control.TO_RECEIVER,
        [
            control.Profile("model", 1, 2, GPU, (PageLayout.packed(GROUP, 16, 4096),), 30.0),
            control.Grant(1, 32, (b"\7\0\0\0",), 12345),
            control.Commit(1, Payload(5, (6, 7))),
            control.Renewed(),
            control.Invitation(b"desc", GPU, 4096, 256, 99),
            control.Unavailable("why"),
        ],
    ),
    "agent-requests": (
        data.REQUESTS,
        [
            data.Hello("name", "borrower", True),
            data.Describe(-1),
            data.Notify(b"done"),
            data.Stream(False, HOST, data.WirePieces(bytes(8), bytes(8)), 1 << 20),
            data.ExportCounter(),
            data.Export(64, (5, 6)),
            data.Adopted((5,)),
            data.Borrow(True, GPU),
            data.Stage(1, data.WireRows(bytes(8), bytes(8), bytes(8), 256, 256)),
            data.Return(),
        ],
    ),
    "agent-replies": (
        data.REPLIES,
        [data.Ok(64, b"h"), data.Refused("why"), data.Described(GEOMETRY, b"b"), data.Changed()],
    ),
}


def test_an_agent_desc_of_version_1():
    desc = AgentDesc.deserialize(bytes.fromhex((FORMATS / "agent-desc-1.hex").read_text()))
    assert msgspec.msgpack.decode(desc.backend_agent_desc, type=data.Card) == CARD
    assert desc.vram_regions == REGIONS


def test_a_ticket_of_version_1():
    assert Ticket.open((FORMATS / "ticket-1.txt").read_text().strip(), KEY) == TICKET


@pytest.mark.parametrize("name", MESSAGES)
def test_the_messages_of_protocol_1(name):
    decoder, messages = MESSAGES[name]
    frames = list(map(bytes.fromhex, (FORMATS / f"{name}-1.hex").read_text().split()))
    assert [decoder.decode(each[4:]) for each in frames] == messages
    # A layout has since gained an optional last field, which readers of this version skip.
    written = [frame(each)[4:].replace(b"\xa9num_pages\xc0", b"") for each in messages]
    written = [each.replace(b"\x88\xa5group", b"\x87\xa5group") for each in written]
    assert written == [each[4:] for each in frames]
    assert all(frame(each)[:4] == (len(frame(each)) - 4).to_bytes(4, "little") for each in messages)


def test_the_checksum_of_protocol_1():
    words = np.arange(2 * 16 * GROUP.token_bytes // 4, dtype=np.uint32)
    grid = Grid(PageLayout.packed(GROUP, 16, words.ctypes.data))
    rows = grid.rows(slice(None), Runs.of(range(3, 30), grid), np.array([1, 0]))
    assert Copier(HOST).checksum(rows) == 0xDBA4E7C5


def test_a_config_file_of_version_1():
    app, read = typer.Typer(), {}

    @app.command()
    @with_settings(omit=PER_WORKER)
    def serve(address: Address, shape: Shape, worker: WorkerConfig, router: RouterConfig) -> None:
        for struct in (address, shape, worker, router):
            read.update(msgspec.structs.asdict(struct))

    CliRunner().invoke(app, ["--config", FORMATS / "config-1.yaml"], catch_exceptions=False)
    expected = msgspec.json.decode((FORMATS / "config-1.json").read_bytes())
    assert {name: read[name] for name in expected} == expected
