"""Judges whether kvferry gives transformers' logits for one model type."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.engine.model import ModelRunner, inspect_model, load_model
from kvferry.engine.step import Draw, SamplingParams, Step
from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from tests.sweep.reference import reference_logits, save_random_model
from tests.sweep.shapes import FIRST_SPECIAL_TOKEN, MAX_LENGTH, tiny_config, variants

OUTCOMES = ("matches", "refused", "unbuilt", "wrong", "error")
FAILURES = ("wrong", "error")
TOLERANCE = 3e-4
"""How far a logit may be from the reference, as a fraction of the largest logit at its position."""

# Each row is a step, and says how many tokens each sequence runs in it. Chunks start and end both
# on and off the edges of pages, one is longer than a window, and some steps only decode.
STEPS = (
    (13, 1, 0),
    (1, 7, 0),
    (2, 16, 4),
    (29, 3, 1),
    (1, 1, 1),
    (17, 9, 0),
    (1, 1, 1),
    (3, 1, 1),
    (1, 1, 1),
    (1, 1, 0),
    (1, 0, 0),
)
_random = np.random.RandomState(0)
SEQUENCES = [_random.randint(5, FIRST_SPECIAL_TOKEN, n).tolist() for n in np.sum(STEPS, axis=0)]
_REFUSAL = "is not supported: "


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""
    note: str = ""
    """What else a reader of the sweep may want to know, such as a variant that was left out."""


def judge(model_type, folder):
    """The worst verdict of the type's variants, whose models are saved under `folder`."""
    try:
        names = variants(model_type)
    except Exception as error:
        return Verdict("unbuilt", describe(error))
    verdict = judge_variant(model_type, names[0], Path(folder, names[0]))
    if verdict.outcome != "matches":
        return verdict
    for name in names[1:]:
        extra = judge_variant(model_type, name, Path(folder, name))
        if extra.outcome in FAILURES:
            return extra._replace(reason=f"with {name} RoPE, {extra.reason}")
        if extra.outcome != "matches":
            verdict = verdict._replace(note=f"{name} RoPE is {extra.outcome}: {extra.reason}")
    return verdict


def judge_variant(model_type, variant, folder):
    try:
        save_random_model(tiny_config(model_type, variant), folder)
        expected = reference_logits(folder, SEQUENCES)
    except Exception as error:
        return _judge_config(folder, describe(error))
    return compare(folder, expected)


def compare(folder, expected):
    """Serve the saved model, and check its logits for `SEQUENCES` against those expected."""
    try:
        served = _served_logits(folder)
        for (index, position), logits in served.items():
            if fault := _difference(logits, expected[index][position]):
                return Verdict("wrong", f"at position {position} of sequence {index}, {fault}")
    except Exception as error:
        return _refusal(error) or Verdict("error", describe(error))
    return Verdict("matches")


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _judge_config(folder, trouble):
    """There is no reference, but kvferry may still refuse the type for its config."""
    try:
        inspect_model(str(folder), HOST, "float32")
    except Exception as error:
        # transformers could not run the model either, so a failure may be the tiny config's fault.
        if (verdict := _refusal(error)) and "its code fails" not in verdict.reason:
            return verdict._replace(note=f"unbuilt too: {trouble}")
    return Verdict("unbuilt", trouble)


def _refusal(error):
    if isinstance(error, KVFerryError) and _REFUSAL in str(error):
        return Verdict("refused", str(error).partition(_REFUSAL)[2])
    return None


def _served_logits(folder):
    """The logits after each chunk of `STEPS`, by the sequence's index and the position."""
    facts = inspect_model(str(folder), HOST, "float32")
    model = load_model(facts, HOST)
    config = CacheConfig(size_bytes=32 << 20, tokens_per_page=8, reuse="off")
    served = {}
    with KVCacheManager(facts.groups, config, HOST) as cache:
        runner = ModelRunner(model, cache.memory, max_batch_size=4, max_model_len=MAX_LENGTH)
        sequences = [Sequence(tokens) for tokens in SEQUENCES]
        for number, counts in enumerate(STEPS):
            # The order changes, so that a sequence's row in the step tells nothing about it.
            order = np.roll(range(len(sequences)), number).tolist()
            spans = {}
            for index in (index for index in order if counts[index]):
                start = sequences[index].num_committed
                spans[index] = (start, start + counts[index])
            served |= _run_step(runner, cache, sequences, spans)
    return served


def _run_step(runner, cache, sequences, spans):
    tokens = []
    for index, (start, end) in spans.items():
        make_room = cache.resize_context if start else cache.prepare_context
        if not make_room(sequences[index], end):
            raise MemoryError(f"the cache has no room for {end} tokens")
        tokens += SEQUENCES[index][start:end]
    step = Step(
        token_ids=np.array(tokens, np.int32),
        starts=np.array([start for start, _ in spans.values()], np.int32),
        counts=np.array([end - start for start, end in spans.values()], np.int32),
        page_tables=tuple(cache.page_tables([sequences[index] for index in spans])),
        draws=tuple(Draw(row, SamplingParams(temperature=0)) for row in range(len(spans))),
    )
    served = {}
    for (index, (_, end)), logits in zip(spans.items(), runner.logits(step), strict=True):
        served[index, end - 1] = logits.clone()
        cache.commit(sequences[index], end)
    return served


def _difference(logits, expected):
    if logits.shape != expected.shape:
        return f"there are {len(logits)} logits and not {len(expected)}"
    largest = expected.abs().max()
    gap = (logits - expected).abs().max() / largest
    if not gap <= TOLERANCE:
        return f"the logits differ by {gap:.2g} of the largest"
    first, second = expected.topk(2).values
    if logits.argmax() != expected.argmax() and first - second > TOLERANCE * largest:
        return f"the greedy token is {logits.argmax()} and not {expected.argmax()}"
    return None
