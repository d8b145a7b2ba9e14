import math

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kvferry.engine.constraints import Constraint, Guide
from kvferry.engine.sampling import DrawnTokens
from kvferry.engine.step import Draw, SamplingParams
from kvferry.memory import record_event

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 1.8])


def sample(logits, draws, positions):
    drawn = DrawnTokens(logits, draws, positions)
    record_event(str(logits.device)).synchronize()
    return drawn.read()[0]


def tokens(draws, device="cpu", logits=LOGITS, positions=None):
    rows = logits.to(str(device)).expand(len(draws), -1).contiguous()
    return [each.token for each in sample(rows, draws, positions or range(len(draws)))]


def greedy(device, prompt=(), generated=(), banned=(), **params):
    draw = Draw(0, SamplingParams(temperature=0, **params), prompt, generated, banned)
    untouched, token = tokens([Draw(0, SamplingParams(temperature=0)), draw], device)
    assert untouched == 1
    return token


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, 1), (0.5, 3, 1), (2, None, 0.7), (1.5, 5, 0.6)]
)
def test_frequencies_follow_transformers_distribution(temperature, top_k, top_p, device):
    scores = TemperatureLogitsWarper(float(temperature))(None, LOGITS[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 8)(None, scores))
    expected = scores[0].softmax(0)
    params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, seed=7)
    found = torch.tensor(tokens([Draw(0, params)] * 4000, device)).bincount(minlength=8) / 4000
    assert torch.equal(found > 0, expected > 0)
    assert (found - expected).abs().max() < 0.03


def test_min_p_keeps_what_transformers_keeps(device):
    scores = MinPLogitsWarper(0.5)(None, TemperatureLogitsWarper(2.0)(None, LOGITS[None]))
    draws = [Draw(0, SamplingParams(temperature=2, min_p=min_p, seed=3)) for min_p in (0.5, 0)]
    found = tokens(draws * 500, device)
    assert set(found[::2]) == set(scores[0].isfinite().nonzero().flatten().tolist()) == {1, 3, 5, 7}
    assert set(found[1::2]) == set(range(8))


def test_each_row_draws_only_what_its_guide_allows(device):
    vocab_size = 1003  # The last byte of a mask is partly used.
    allowed = [{0, 7, 8}, None, {31, 32, 1002}]
    guides = [each and Guide(Constraint(vocab_size, allowed=each)) for each in allowed]
    draws = [Draw(0, SamplingParams(seed=1), guide=guide) for guide in guides]
    found = tokens(draws * 100, device, torch.zeros(vocab_size))
    assert [set(found[::3]), set(found[2::3])] == allowed[::2]
    assert len(set(found[1::3])) > 50


def test_each_row_keeps_its_own_settings(device):
    mixed = [{"temperature": 0}, {"top_k": 2}, {"top_p": 0}, {"temperature": 50, "top_k": 10**30}]
    found = tokens([Draw(0, SamplingParams(seed=1, **each)) for each in mixed] * 200, device)
    assert [set(found[row::4]) for row in range(4)] == [{1}, {1, 7}, {1}, set(range(8))]


@pytest.mark.parametrize("seed", [0, -5, 2**80])
def test_a_seed_and_a_position_fix_the_draw(seed, device):
    draws, flat = [Draw(0, SamplingParams(seed=seed))] * 20, torch.zeros(1000)
    first = tokens(draws, device, flat)
    assert tokens(draws, device, flat, range(19, -1, -1)) == first[::-1]
    assert tokens([Draw(0, SamplingParams(seed=seed + 1))] * 20, device, flat)[:-1] != first[1:]


def test_draws_without_a_seed_differ():
    draws, flat = [Draw(0, SamplingParams())] * 20, torch.zeros(1000)
    assert tokens(draws, logits=flat) != tokens(draws, logits=flat)


def test_penalties_count_only_generated_tokens(device):
    assert greedy(device, prompt=[1, 1], presence_penalty=2, frequency_penalty=2) == 1
    assert greedy(device, generated=[1, 1], presence_penalty=0.15) == 1
    assert greedy(device, generated=[1, 1], presence_penalty=0.25) == 7
    assert greedy(device, generated=[1], frequency_penalty=0.15) == 1
    assert greedy(device, generated=[1, 1], frequency_penalty=0.15) == 7
    assert greedy(device, generated=[6] * 3, frequency_penalty=-2) == 6


@pytest.mark.parametrize("shift", [0, -3])
def test_repetition_penalty_is_transformers(shift, device):
    expected = RepetitionPenaltyLogitsProcessor(1.6)(torch.tensor([[1, 7]]), LOGITS[None] + shift)
    draw = Draw(0, SamplingParams(temperature=0, repetition_penalty=1.6), [1], [7, 7])
    assert tokens([draw], device, LOGITS + shift) == [expected.argmax()] == [3]


def test_a_ban_beats_any_bias(device):
    assert greedy(device, logit_bias=((6, 100),)) == 6
    assert greedy(device, logit_bias=((6, 1e300),), banned=[6, 1]) == 7


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"temperature": 2e-5, "repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300, "top_p": 0.5},
    ],
)
def test_extreme_settings_never_draw_a_banned_token(extreme, device):
    draw = Draw(0, SamplingParams(**extreme), prompt=range(8), banned=[0, 1, 7])
    assert set(tokens([draw] * 50, device)) <= {2, 3, 4, 5, 6}


def test_logprobs_are_the_models_own(device):
    settings = [
        {"logprobs": 2, "logit_bias": ((6, 100),)},
        {},
        {"logprobs": 0, "temperature": 0},
        {"logprobs": 20},
    ]
    logits = LOGITS.to(str(device)).repeat(4, 1)
    biased, silent, bare, many = sample(
        logits, [Draw(0, SamplingParams(**each)) for each in settings], range(4)
    )
    expected = LOGITS.log_softmax(0).tolist()
    assert (biased.token, biased.logprobs.chosen) == (6, pytest.approx(expected[6]))
    assert biased.logprobs.top == tuple((token, pytest.approx(expected[token])) for token in (1, 7))
    assert silent.logprobs is None
    assert (bare.logprobs.chosen, bare.logprobs.top) == (pytest.approx(expected[1]), ())
    assert [token for token, _ in many.logprobs.top] == LOGITS.argsort(descending=True).tolist()


@pytest.mark.parametrize("token", [-1, 8])
def test_a_token_outside_the_vocabulary_cannot_reach_another_row(token):
    with pytest.raises(ValueError, match="from 0 to 7"):
        greedy("cpu", logit_bias=((token, 1.0),))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("temperature", math.nan),
        ("top_k", 0),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("logit_bias", ((1, math.inf),)),
        ("logprobs", -1),
    ],
)
def test_bad_settings_are_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        SamplingParams(**{field: value})
