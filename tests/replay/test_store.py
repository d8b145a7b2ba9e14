import random
from contextlib import closing

import numpy as np
import pytest

from kvferry.handoff import Prompt
from kvferry.replay.fleet import ANY_MODEL
from kvferry.replay.store import StoredPrompt, StoreModel
from tests.store.ranks import FULL_ATTENTION, StoreRank


def stored(tokens):
    return StoredPrompt(np.array(tokens, np.uint32))


@pytest.mark.parametrize("options", [FULL_ATTENTION, {}], ids=["full attention", "hybrid"])
def test_the_model_finds_what_a_real_store_finds(tmp_path, options):
    rng = random.Random(0)
    with closing(StoreRank(tmp_path, num_pages=256, **options)) as real:
        model = StoreModel([layout.group for layout in real.memory.layouts], None)
        base = [rng.randrange(1000) for _ in range(3500)]
        for end in (20, 40, 300, 512, 3400):
            assert real.save(Prompt(base[:end])) == (end > 20)
            model.save(stored(base), end)
        found = set()
        for shared in (30, 40, 41, 256, 300, 400, 512, 600, 2700, 2815, 2816, 3399, 3400, 3500):
            for tokens in (base[:shared], base[:shared] + [1000] * 70):
                for start in (0, rng.randrange(shared)):
                    expected = real.find(Prompt(tokens), start=start) or start
                    assert model.find(stored(tokens), start, len(tokens) - 1) == expected
                    found.add(expected)
        assert {0, 40, 300, 512, 3400} <= found


def test_the_least_recently_saved_goes_first_and_its_end_before_its_start():
    model, prompts = StoreModel(ANY_MODEL, 1536), [stored([n] * 600) for n in range(3)]
    for number in (0, 1, 0, 2):
        model.save(prompts[number], 600)
    assert [model.find(each, 0, 600) for each in prompts] == [600, 256, 600]
