"""A made-up trace, for trying the tools without a recorded one."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from kvferry.errors import KVFerryError
from kvferry.replay.formats import MOONCAKE


def write_sample_trace(path: Path, num_requests: int = 2000) -> None:
    try:
        with path.open("x") as file:
            file.writelines(f"{line}\n" for line in sample_trace(num_requests))
    except OSError as error:
        raise KVFerryError(f"cannot write a sample trace to {path}: {error.strerror}") from error


def sample_trace(num_requests: int, seed: int = 0) -> Iterator[str]:
    """Lines in Mooncake's format: made-up chats that share a few system prompts."""
    rng, size = random.Random(seed), MOONCAKE.tokens_per_id
    num_systems = next_id = 4
    chats: list[list[int]] = []
    time_ms = 0.0
    for _ in range(num_requests):
        time_ms += rng.expovariate(1 / 250)
        if chats and rng.random() < 0.55:
            history = chats.pop(-1 - min(int(rng.expovariate(1 / 120)), len(chats) - 1))
        else:
            history = [rng.randrange(num_systems)]
        count = 1 + int(rng.expovariate(1 / 4))
        ids, next_id = [*history, *range(next_id, next_id + count)], next_id + count
        chats.append(ids[:-1])
        record = {
            "timestamp": round(time_ms),
            "input_length": len(ids) * size - rng.randrange(1, size),
            "output_length": 1 + int(rng.expovariate(1 / 200)),
            "hash_ids": ids,
        }
        yield json.dumps(record)
