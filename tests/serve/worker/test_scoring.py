"""A prompt's scores are transformers', whichever way its tokens go through the scheduler."""

from unittest import mock

import pytest

from kvferry.engine import handoffs
from tests.serve.worker.harness import GREEDY, prompt_of, running, wait_until
from tests.tiny_models import reference_logits, save_tiny_model


def scoring(prompt, **fields):
    return GREEDY | {"prompt": prompt, "echo": True, "logprobs": 0} | fields


def check(reply, model, prompt):
    assert reply.status_code == 200, reply.text
    [choice] = reply.json()["choices"]
    tokens = prompt + choice["token_ids"]
    rows = reference_logits(model, tokens).log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=False)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=2e-3)


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_5"])
def test_windows_capped_logits_and_state_are_scored_in_few_rows_at_a_time(
    tmp_path, model_type, background
):
    model, prompts = save_tiny_model(tmp_path, model_type), [prompt_of(90), prompt_of(70)]
    with running(model, max_batch_size=8, max_batch_tokens=64) as worker:
        worker.parts.engine._runs_ahead = True  # as on a GPU
        worker.tokens(GREEDY | {"prompt": prompts[0]})
        steps = []
        with worker.before_each_step(steps.append):
            replies = [background(worker.post, scoring(prompt)) for prompt in prompts]
            for reply, prompt in zip(replies, prompts, strict=True):
                check(reply.result(), model, prompt)
    most = max(sum(len(each.targets) for each in step.scorings) for step in steps)
    # Gemma 2 caps its logits after the head, so a step has a row of them for each scored token.
    assert most <= 8 if model_type == "gemma2" else most > 8


def test_a_prompt_that_is_preempted_while_it_is_scored_goes_on_where_it_was(llama, background):
    prompt = prompt_of(120)
    with running(llama, cache_tokens=144, max_batch_tokens=4) as worker:
        worker.tokens(GREEDY | {"prompt": prompt})
        engine, steps = worker.parts.engine, []

        def hold_the_first(step):
            steps.append(step)
            wait_until(lambda: len(steps) > 1 or engine.stats().requests == 2)

        with worker.before_each_step(hold_the_first):
            older = background(worker.tokens, GREEDY | {"prompt": [1], "max_tokens": 40})
            wait_until(lambda: steps)
            reply = worker.post(scoring(prompt))
        older.result()
        assert worker.status.preemptions
    check(reply, llama, prompt)
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_decode_scores_a_prompt_itself_if_the_scores_do_not_come(llama):
    prompt = prompt_of(50)
    with running(llama, "prefill") as prefill, running(llama, "decode") as decode:
        unscored = prefill.prefill(GREEDY | {"prompt": prompt})
        check(decode.post(unscored | scoring(prompt)), llama, prompt)
        assert decode.status.handoffs.recomputed == 1

        with mock.patch.object(handoffs, "_MAX_SCORE_BYTES", 100):
            too_many = prefill.prefill(scoring(prompt))
        assert too_many["kv_transfer_params"]["ticket"] is None
        check(decode.post(too_many), llama, prompt)
