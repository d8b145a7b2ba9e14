"""What is saved comes back, byte for byte, to any worker of the same model and to no other."""

import pytest

from kvferry.handoff import Prompt
from kvferry.memory import Content
from kvferry.store import Hit, KVStore
from tests.handoff.hybrid import shards
from tests.store.ranks import FULL_ATTENTION, prompt


@pytest.mark.parametrize("storage", ["pool", "token-major", "fused"])
@pytest.mark.parametrize("start", [0, 300, 600])
def test_every_kind_of_buffer_comes_back_in_other_pages(rank, device, storage, start):
    assert rank(device=device).save(prompt(601))
    reader = rank(device=device, storage=storage, tokens_per_page=24)
    assert reader.load(prompt(700), start) == 601
    assert reader.store.stats().hit_tokens == 601 - start


@pytest.mark.parametrize(
    ("writers", "readers"),
    [
        (shards(2), shards(1)),
        (shards(1), shards(2)),
        (shards(2, (range(3), range(3, 6))), shards(1, (range(2), range(2, 6)))),
    ],
)
def test_ranks_read_what_other_ranks_wrote(rank, writers, readers):
    whole = {"all_layouts": rank().memory.layouts}
    writers, readers = ([rank(**each, **whole) for each in side] for side in (writers, readers))
    for writer in writers:
        assert readers[0].find(prompt(400)) == 0, "an object counts only with all its siblings"
        assert writer.save(prompt(300))
    hit = readers[0].store.find(prompt(400)).result()
    assert [reader.load(prompt(400), hit=hit) for reader in readers] == [300] * len(readers)
    assert all(reader.save(prompt(300)) for reader in readers)
    assert not any(reader.store.stats().written_objects for reader in readers)


def test_the_longest_stored_prefix_is_found(rank):
    writer = rank(**FULL_ATTENTION, num_pages=400)
    for length in (40, 5000, 5100):
        writer.save(prompt(length))
    parted = {at: Prompt([*prompt(at).tokens, *[1001] * 300]) for at in (39, 200, 3000, 5099)}
    assert [writer.find(each) for each in parted.values()] == [0, 40, 2816, 5000]
    assert [writer.find(prompt(length)) for length in (40, 512, 5100, 9000)] == [
        39,
        511,
        5099,
        5100,
    ]
    assert writer.find(prompt(9000), start=5100) == 0
    assert writer.find(prompt(9000), max_tokens=1000) == 1000
    assert writer.load(prompt(5100), start=4000) == 5099


def test_windows_and_state_are_found_only_where_they_were_saved(rank):
    writer = rank()
    for length in (250, 600):
        writer.save(prompt(length))
    assert [writer.find(prompt(length)) for length in (250, 251, 500, 601)] == [0, 250, 250, 600]


def test_a_model_with_no_full_attention_is_found_too(rank):
    writer = rank(layers=range(4, 6))
    writer.save(prompt(900))
    assert writer.load(prompt(1000)) == 900


def test_a_conversation_writes_only_what_is_new(rank):
    writer = rank(**FULL_ATTENTION)
    counts = []
    for length in (600, 600, 800):
        writer.save(prompt(length))
        counts.append(writer.store.stats().written_objects)
    assert counts == [3, 3, 5]


@pytest.mark.parametrize(
    "scope",
    [{"salt": "b"}, {"salt": ""}, {"adapter": "a"}, {"contents": [Content(3, 9, b"cat")]}],
)
def test_kv_is_not_shared_across_salts_adapters_or_images(rank, scope):
    writer = rank(**FULL_ATTENTION)
    writer.save(prompt(300))
    assert writer.find(prompt(400, **scope)) == 0
    assert writer.misses == {"absent": 1}
    writer.save(prompt(300, **scope))
    assert writer.find(prompt(400, **scope)) == 300


def test_an_image_changes_only_the_objects_from_its_start_on(rank):
    writer = rank(**FULL_ATTENTION)
    writer.save(prompt(600, contents=[Content(300, 400, b"cat")]))
    assert writer.find(prompt(700, contents=[Content(300, 400, b"dog")])) == 256


@pytest.mark.parametrize("length", [100, 300])
@pytest.mark.parametrize("other", [{"model_id": "tuned"}, {"layers": range(1, 5)}])
def test_other_weights_or_lifetimes_are_a_miss_that_says_so(rank, other, length):
    rank(**FULL_ATTENTION).save(prompt(length))
    reader = rank(**FULL_ATTENTION | other)
    assert reader.find(prompt(400)) == 0
    assert reader.misses == {"other_weights": 1}


def test_a_wrong_call_raises_and_touches_nothing(rank, location):
    reader = rank(**FULL_ATTENTION)
    pages, store = reader.allocate(300), reader.store
    for error, call in [
        (TypeError, lambda: store.find([1, 2])),
        (TypeError, lambda: store.load(prompt(300), None, pages)),
        (ValueError, lambda: store.load(prompt(200), Hit(300, 300), pages)),
        (ValueError, lambda: store.load(prompt(300), Hit(300, 300), [[0] * 19] * 2)),
        (ValueError, lambda: store.save(prompt(400), pages)),
        (TypeError, lambda: store.save(prompt(300), pages, after="cpu")),
        (TypeError, lambda: store.load(prompt(300), Hit(300, 300), pages, after="cpu")),
        (TypeError, lambda: KVStore(location, reader.memory, "model", on_progress=True)),
    ]:
        with pytest.raises(error):
            call()
    assert reader.is_untouched
    assert store.stats().last_error is None
    store.close()
    with pytest.raises(ValueError, match="closed"):
        store.find(prompt(300))
