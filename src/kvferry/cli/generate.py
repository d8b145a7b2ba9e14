"""`kvferry generate`."""

import asyncio
import functools
import json
import os
import sys
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct
from rich.filesize import decimal

from kvferry.cli.progress import StartProgress
from kvferry.cli.serve import PER_WORKER
from kvferry.cli.settings import with_settings
from kvferry.serve.config import WorkerConfig
from kvferry.serve.logs import configure_logging

if TYPE_CHECKING:
    from kvferry.serve.launch.generate import Answer


class Options(Struct, frozen=True):
    prompt: list[str]
    max_tokens: Annotated[int, Meta(ge=1)] = 64
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    chat: bool = True
    colocated: bool = False
    json: bool = False


@with_settings(
    omit=(
        *PER_WORKER,
        "api_key",
        "kv_events",
        "kv_events_topic",
        "served_model_name",
        "max_queue",
        "drain_timeout_s",
    )
)
def generate(options: Options, config: WorkerConfig) -> None:
    """Answer prompts through a prefill and a decode process, and report each hand-off."""
    os.environ.setdefault("KVFERRY_LOG_LEVEL", "warning")
    configure_logging("router")
    answers = asyncio.run(_generate(options, config))
    if options.json:
        print(json.dumps({"model": config.name, "answers": msgspec.to_builtins(answers)}))


async def _generate(options: Options, config: WorkerConfig) -> "list[Answer]":
    from kvferry.serve.launch import launch, place_workers, worker_configs
    from kvferry.serve.launch.generate import answer, parse_token_ids

    is_dummy = config.load_format == "dummy"
    prompts = [parse_token_ids(text) if is_dummy else text for text in options.prompt]
    sampling = {"max_tokens": options.max_tokens, "temperature": options.temperature}
    place = functools.partial(place_workers, worker_configs(config, colocated=options.colocated))
    show = (lambda _: None) if options.json else _show

    answers = []
    with StartProgress() as progress:
        async with launch(place, config, progress.update) as client:
            progress.finish()
            for text, prompt in zip(options.prompt, prompts, strict=True):
                show(f"> {text}\n")
                answers.append(await answer(client, prompt, sampling, show, as_chat=options.chat))
                show(f"{answers[-1].token_ids if is_dummy else ''}\n{_summary(answers[-1])}\n\n")
    return answers


def _show(text: str) -> None:
    """Write a model's text without the control characters that a terminal would act on."""
    printable = "".join(char for char in text if not _is_control(char))
    sys.stdout.buffer.write(printable.encode(sys.stdout.encoding, errors="replace"))
    sys.stdout.flush()


def _is_control(char: str) -> bool:
    return char not in "\n\t" and (char < " " or "\x7f" <= char <= "\x9f")


def _summary(answer: "Answer") -> str:
    moved = answer.handoff
    if moved is None:
        return "[no hand-off: one worker ran both phases]"
    if moved.recomputed:
        return "[the hand-off failed, and decode computed the prompt itself]"
    return (
        f"[hand-off: {moved.tokens} of {answer.prompt_tokens} prompt tokens moved, "
        f"{decimal(moved.bytes)} over the {moved.transport} transport "
        f"in {moved.seconds * 1000:.1f} ms]"
    )
