"""What outlives a process still reads. The files in formats/ never change: new versions add one."""

import shutil
from pathlib import Path

import msgspec
import numpy as np
import torch
import typer
from typer.testing import CliRunner

from kvferry.cli.serve import PER_WORKER, Address, Shape
from kvferry.cli.settings import with_settings
from kvferry.handoff import Prompt
from kvferry.handoff.ticket import Endpoint, Ticket, model_digest
from kvferry.memory import HOST, Content, Device, KVMemory, LayerGroup, PageLayout
from kvferry.memory.copier import Copier
from kvferry.memory.grid import TokenRuns, make_grids
from kvferry.serve.config import WorkerConfig
from kvferry.serve.router.config import RouterConfig
from kvferry.store import Hit, KVStore
from kvferry.store.directory import Directory
from kvferry.store.inspection import read_info
from kvferry.store.names import Schema
from kvferry.transport import AgentDesc, VramRegionInfo, VramRegionMap
from kvferry.transport.agent import Card
from tests.store import specification as spec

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
    rows = grid.rows(slice(None), TokenRuns.of([range(3, 30)], grid), np.array([1, 0]))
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


STORED = Prompt(range(300), "tenant", 7, [Content(270, 280, b"cat")])
STORED_PAGES = [list(range(19)), list(range(19)), [0]]
STORED_PLANES = [
    [("k", 0, 0), ("k", 0, 1), ("v", 0, 0), ("v", 0, 1)],
    [("latent", 1, 0)],
    [("conv", 2, 0)],
]
"""Of a layer with full attention, one with a window and sinks, and one with state."""


def stored_memory():
    """Empty pages for the sample's model, and each plane of them as `[position, word]`."""
    k, v = torch.zeros(2, 19, 2, 16, 1)
    latent, conv = torch.zeros(19, 1, 16, 2), torch.zeros(1, 1, 3, 2)
    layers, states = [(k, v), (latent,), None], [None, None, {"conv": conv}]
    memory = KVMemory.from_tensors(layers, states=states, windows=[None, 9, None], sink_tokens=2)
    tensors = {"k": k, "v": v, "latent": latent, "conv": conv}
    return memory, {
        spec.plane_id(role, layer, head): tensors[role][:, head].view(torch.int32)
        for planes in STORED_PLANES
        for role, layer, head in planes
    }


def stored_objects(folder):
    files = (folder / "kvferry-v1").glob("??/*/*")
    return {str(file.relative_to(folder / "kvferry-v1")): file.read_bytes() for file in files}


def save_sample(folder):
    memory, planes = stored_memory()
    for plane, pages in planes.items():
        rows = spec.numbered_rows(plane, range(pages[..., 0].numel()), pages.shape[2])
        pages[:] = torch.from_numpy(rows).view(pages.shape)
    with KVStore(folder, memory, "model") as store:
        assert store.save(STORED, STORED_PAGES).result()


def test_a_store_of_version_1_is_found_and_loaded(tmp_path):
    folder = shutil.copytree(FORMATS / "store-1", tmp_path / "store")
    info = read_info(Directory(folder, 1 << 30))
    assert (info.objects, info.reports, info.written_objects) == (3, 1, 3)
    memory, planes = stored_memory()
    with KVStore(folder, memory, "model", timeout_s=60) as store:
        assert (hit := store.find(STORED, max_tokens=300).result()) == Hit(300, 300)
        assert store.load(STORED, hit, STORED_PAGES).result() == 300
    wanted = [*[list(range(300))] * 4, [0, 1, *range(292, 300)], [0, 1, 2]]
    for (plane, pages), positions in zip(planes.items(), wanted, strict=True):
        rows = pages.flatten(0, 1)[positions].numpy()
        assert (rows == spec.numbered_rows(plane, positions, rows.shape[1])).all()


def test_a_store_of_version_1_has_the_names_and_bytes_that_the_manual_gives(tmp_path):
    traits = [
        [["k", "float32", 1, 1], [None, 0, False], None],
        [["v", "float32", 1, 1], [None, 0, False], None],
        [["latent", "float32", 2, 1], [9, 2, False], None],
        [["conv", "float32", 2, 3], [None, 0, True], None],
    ]
    full, window, state = ([spec.plane_id(*each) for each in group] for group in STORED_PLANES)
    scope = {"salt": "tenant", "adapter": 7, "contents": [(270, 280, b"cat")]}
    expected = {}
    for kind, end, sections in [
        ("chunk", 256, [(full, 4, [(0, 256)])]),
        ("chunk", 300, [(full, 4, [(256, 300)])]),
        ("resume", 300, [(window, 8, [(0, 2), (292, 300)]), (state, 8, [(0, 3)])]),
    ]:
        path = spec.path_of(spec.model_hash("model", traits), kind, end, range(300), **scope)
        expected[path] = spec.object_bytes(path, "model", sections, spec.numbered_rows)
    assert stored_objects(FORMATS / "store-1") == expected
    save_sample(tmp_path)
    assert stored_objects(tmp_path) == expected


def test_a_store_of_version_1_names_opaque_pages_as_the_manual_says():
    memory = KVMemory.from_tensors([(torch.zeros(3, 2, 24, 4),)], opaque="packed")
    trait = [["latent", "float32", 4, 1], [None, 0, False], ["packed", 24, 2, 384, 16]]
    schema = Schema.of("model", memory.layouts)
    assert (schema.digest, schema.chunk_tokens) == (spec.model_hash("model", [trait]), 264)
