"""What outlives a process still reads. The files in formats/ never change: new versions add one."""

from pathlib import Path

import msgspec
import numpy as np
import typer
from typer.testing import CliRunner

from kvferry.cli.serve import PER_WORKER, Address, Shape
from kvferry.cli.settings import with_settings
from kvferry.handoff import Prompt
from kvferry.handoff.ticket import Endpoint, Ticket, model_digest
from kvferry.memory import HOST, Device, LayerGroup, PageLayout
from kvferry.memory.copier import Copier
from kvferry.memory.grid import Runs, make_grids
from kvferry.serve.config import WorkerConfig
from kvferry.serve.router.config import RouterConfig
from kvferry.transport import AgentDesc, VramRegionInfo, VramRegionMap
from kvferry.transport.agent import Card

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
CARD = Card(version=1, backend="tcp", life=ID, host="10.0.0.1", port=4001, generation=2)
REGIONS = VramRegionMap([VramRegionInfo(0x600000, 0x1200000, 0x600000)])


def test_an_agent_desc_of_version_1():
    desc = AgentDesc.deserialize(bytes.fromhex((FORMATS / "agent-desc-1.hex").read_text()))
    assert msgspec.msgpack.decode(desc.backend_agent_desc, type=Card) == CARD
    assert desc.vram_regions == REGIONS


def test_a_ticket_of_version_1():
    assert Ticket.open((FORMATS / "ticket-1.txt").read_text().strip(), KEY) == TICKET


def test_the_checksum():
    words = np.arange(2 * 16 * GROUP.token_bytes // 4, dtype=np.uint32)
    grid = make_grids([PageLayout.packed(GROUP, 16, words.ctypes.data)])[0]
    rows = grid.rows(slice(None), Runs.of([range(3, 30)], grid), np.array([1, 0]))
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
