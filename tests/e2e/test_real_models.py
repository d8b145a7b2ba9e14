"""Published models give transformers' own tokens through a prefill and a decode process."""

import pytest

from tests.e2e.servers import Servers, at_once
from tests.tiny_models import reference_model, reference_tokens

MAX_TOKENS = 12
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "A ferry carries passengers and cars across a river. " * 4 + "In winter, the ferry",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "1, 1, 2, 3, 5, 8, 13, 21,",
    "Le café est fermé aujourd'hui parce que",
    "Q: Why is the sky blue?\nA: Because the molecules of the air scatter",
    "Dear Sir or Madam, I am writing to complain about the state of the harbour, which",
]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow),
        "distilbert/distilgpt2",
    ],
)
def model(request):
    try:
        reference_model(request.param)
    except OSError as error:
        pytest.skip(f"cannot download {request.param}: {error}")
    yield request.param
    reference_model.cache_clear()


@pytest.fixture(scope="module")
def cases(model):
    """Each text, its length in tokens, and what `generate()` appends to it."""
    from transformers import AutoTokenizer

    prompts = AutoTokenizer.from_pretrained(model)(TEXTS)["input_ids"]
    return [
        (text, len(prompt), reference_tokens(model, prompt, MAX_TOKENS))
        for text, prompt in zip(TEXTS, prompts, strict=True)
    ]


@pytest.fixture(scope="module")
def router(model, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers"), model) as servers:
        yield servers.pair("--dtype=float32", "--on-handoff-failure=fail", "--cache-tokens=2048")[0]


@pytest.mark.parametrize("run", [map, at_once], ids=["alone", "eight-at-once"])
def test_greedy_tokens_equal_generate_cold_and_warm(router, cases, run):
    texts, lengths, expected = zip(*cases, strict=True)

    def moved_tokens():
        before = router.status("decode").handoffs
        answers = run(lambda text: router.tokens(text, MAX_TOKENS, cache_salt=run.__name__), texts)
        assert tuple(answers) == expected
        router.wait_clean()
        after = router.status("decode").handoffs
        assert (after.completed - before.completed, after.recomputed) == (len(texts), 0)
        return after.tokens - before.tokens, after.bytes - before.bytes

    cold_tokens, cold_bytes = moved_tokens()
    warm_tokens, warm_bytes = moved_tokens()
    assert cold_tokens == sum(lengths)
    assert warm_tokens < cold_tokens / 2
    assert warm_bytes < cold_bytes / 2
