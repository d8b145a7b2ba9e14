"""`kvferry bench api`: what a JSON schema and tracing cost a server that is busy."""

import contextlib
import sysconfig
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from kvferry.bench.report import Report, gpu_name
from kvferry.bench.serve_load import Driver
from kvferry.bench.serve_systems import System, kvferry_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.bench.turns import take_turns_async
from kvferry.errors import KVFerryError
from kvferry.memory.allocate import pick_device
from kvferry.serve.api import listen, serving, url_of

_LENGTHS = 128, 128
"""The tokens in and out of each request."""
_METHOD = "Figures are a client's, and medians of rounds. A time is for two requests a client."


def _schema_fields(**limit: int) -> dict[str, object]:
    """Request fields that ask for a JSON list so long that no answer reaches its end."""
    fields = {
        "pier": {"enum": ["north", "south", "old harbour"]},
        "date": {"type": "string", "format": "date"},
        "passengers": {"type": "integer", "minimum": 0, "maximum": 5000},
        "is_full": {"type": "boolean"},
        "remark": {"type": "string", **limit},
    }
    trip = {"type": "object", "properties": fields, "required": list(fields)}
    schema = {"type": "array", "items": trip | {"additionalProperties": False}, "minItems": 100}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


async def compare_features(
    model: str | None, device: str, num_clients: int, rounds: int, *, colocated: bool
) -> Report:
    """Two servers run side by side, one of them with tracing, and take turns."""
    with model_or_shape(model) as (folder, name):
        flags = [f"--device={device}", "--max-model-len=512", f"--cache-tokens={512 * num_clients}"]
        flags += ["--colocated"] if colocated else []
        if model is None:
            _train_tokenizer(folder)
            flags.append("--load-format=dummy")
        async with _collector() as (url, exports):
            untraced, traced = (kvferry_system("kvferry", folder, *flags) for _ in range(2))
            systems = (
                _with_env(untraced, OTEL_SDK_DISABLED="true"),
                _with_env(traced, OTEL_EXPORTER_OTLP_ENDPOINT=url),
            )
            async with running(*systems) as (first, second):
                plain = first.driver
                drivers = {
                    "plain": plain,
                    # A random model seldom ends a string, and masks are cheap inside one. With
                    # maxLength it visits every field, and often nears the limit, which costs most.
                    "schema": Driver(plain.client, plain.model, _schema_fields()),
                    "schema with maxLength": Driver(
                        plain.client, plain.model, _schema_fields(maxLength=60)
                    ),
                    "plain, traced": second.driver,
                }
                case = "{} in, {} out, {} at once".format(*_LENGTHS, num_clients)
                rows = await take_turns_async(
                    case,
                    lambda d: d.throughput(num_clients, *_LENGTHS),
                    drivers,
                    rounds,
                    warm_up=True,
                )
            if not exports:
                raise KVFerryError("the traced server exported no spans: install kvferry[tracing]")
    plain_rate = rows[0].details["tokens_per_s"]
    rows = [row.plus(of_plain=row.details["tokens_per_s"] / plain_rate) for row in rows]
    title = f"Serving {name} {'colocated' if colocated else 'as a pair'}"
    gpu = gpu_name(pick_device(device))
    return Report(title, _METHOD, rows, plotted=("tokens_per_s",), gpu=gpu)


def _with_env(system: System, **env: str) -> System:
    return replace(system, commands=tuple(replace(each, env=env) for each in system.commands))


@contextlib.asynccontextmanager
async def _collector() -> AsyncIterator[tuple[str, list[int]]]:
    """Yield the URL of an OTLP endpoint, and a list of the sizes of the exports that it gets."""
    sizes: list[int] = []

    async def take(request: web.Request) -> web.Response:
        sizes.append(len(await request.read()))
        return web.Response(content_type="application/x-protobuf")

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/traces", take)
    with listen("127.0.0.1", 0) as listener:
        async with serving(app, listener):
            yield url_of(listener), sizes


def _train_tokenizer(folder: str) -> None:
    """A mask's cost depends on the vocabulary, so the shape gets one as large as Llama's.

    It is learnt from Python's standard library, which every machine has.
    """
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    tokenizer = ByteLevelBPETokenizer()
    texts = (path.read_text(errors="replace") for path in files)
    tokenizer.train_from_iterator(texts, 128_000, min_frequency=1, show_progress=False)
    tokenizer.save(file := f"{folder}/tokenizer.json")
    special = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    PreTrainedTokenizerFast(tokenizer_file=file, **special).save_pretrained(folder)
