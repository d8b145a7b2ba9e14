"""`kvferry bench api`: what a JSON schema and tracing cost a server that is busy."""

import contextlib
import statistics
import sysconfig
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from kvferry.bench.report import Report, Row
from kvferry.bench.serve_load import Driver, random_requests, succeeded, summarize
from kvferry.bench.serve_systems import Running, System, kvferry_system, running
from kvferry.bench.shapes import model_or_shape
from kvferry.errors import KVFerryError
from kvferry.serve.api import listen, serving, url_of

_INPUT_TOKENS, _OUTPUT_TOKENS = 128, 128


def _trips(**limit: int) -> dict[str, object]:
    """The fields that ask for a list of records, which outlasts any answer."""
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
                rows = await _take_turns(first, second, num_clients, rounds)
            if not exports:
                raise KVFerryError("no spans came: install kvferry[tracing]")
    return Report(f"Serving {name} {'colocated' if colocated else 'as a pair'}", rows)


async def _take_turns(plain: Running, traced: Running, num_clients: int, rounds: int) -> list[Row]:
    client, model = plain.driver.client, plain.driver.model
    drivers = {
        "plain": plain.driver,
        # A random model seldom ends a string, and masks are cheap inside one. With a limit it goes
        # through every field again and again, and is often near the limit, where they cost most.
        "schema": Driver(client, model, _trips()),
        "schema with maxLength": Driver(client, model, _trips(maxLength=60)),
        "plain, traced": traced.driver,
    }
    results: dict[str, list[dict[str, float]]] = {name: [] for name in drivers}
    for _ in range(1 + rounds):  # The first round warms up.
        for name, driver in drivers.items():
            requests = random_requests(2 * num_clients, _INPUT_TOKENS, _OUTPUT_TOKENS)
            timings = await driver.closed_loop(requests, num_clients)
            results[name].append(summarize(succeeded(timings)))

    def median(name: str, figure: str) -> float:
        return statistics.median(each[figure] for each in results[name][1:])

    case = f"{_INPUT_TOKENS} in, {_OUTPUT_TOKENS} out, {num_clients} at once"
    return [
        Row(
            case,
            name,
            median(name, "seconds"),
            {
                "tokens_per_s": median(name, "tokens_per_s"),
                "of_plain": median(name, "tokens_per_s") / median("plain", "tokens_per_s"),
                "first_token_p50_ms": median(name, "first_token_p50_ms"),
            },
        )
        for name in drivers
    ]


def _with_env(system: System, **env: str) -> System:
    return replace(system, commands=tuple(replace(each, env=env) for each in system.commands))


@contextlib.asynccontextmanager
async def _collector() -> AsyncIterator[tuple[str, list[int]]]:
    """An OTLP endpoint, and the size of each export that it has taken."""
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
