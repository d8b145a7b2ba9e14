"""Cache keys that include content other than tokens."""

import copy
import pickle

import pytest

from kvferry.cache import Sequence
from kvferry.memory import HOST, Content
from tests.cache.contents import Contents, group, make_manager, page_bytes, prompt, state_group

CAT, DOG = Content(6, 10, b"cat"), Content(6, 10, b"dog")
BIRD = Content(13, 15, b"bird")


@pytest.fixture
def model():
    with make_manager(HOST, pages=32) as manager:
        yield Contents(manager)


@pytest.mark.parametrize(
    ("contents", "hit"),
    [
        ([CAT, BIRD], 18),
        ([BIRD, CAT], 18),
        ([CAT], 12),
        ([DOG, BIRD], 4),
        ([Content(6, 11, b"cat"), BIRD], 4),
        ([Content(7, 10, b"cat"), BIRD], 4),
        ([Content(6, 1 << 70, b"cat")], 4),
        ([Content(0, 1, b"cat"), CAT, BIRD], 0),
        ([], 4),
    ],
)
def test_pages_are_shared_up_to_the_one_in_which_contents_differ(model, contents, hit):
    model.serve(prompt(1, 18), contents=[CAT, BIRD])
    assert model.serve(prompt(1, 20), contents=contents) == hit


def test_a_content_in_the_last_partial_page_is_part_of_its_key(model):
    model.serve(prompt(1, 7), contents=[CAT])
    assert [model.serve(prompt(1, 12), contents=[each]) for each in (DOG, CAT)] == [4, 7]


@pytest.mark.parametrize("others", [[], [group()]])
def test_snapshots_are_keyed_by_contents_too(others):
    with make_manager(HOST, [state_group(), *others], size_bytes=32 * page_bytes()) as manager:
        model = Contents(manager)
        model.serve(prompt(1, 11), contents=[CAT])
        assert [model.serve(prompt(1, 12), contents=[each]) for each in (DOG, CAT)] == [0, 11]


def test_forks_and_drafts_keep_the_contents(model):
    manager, parent = model.manager, model.run(prompt(1, 10), contents=[CAT])
    child = manager.fork(parent)
    child.extend(prompt(2, 9))
    manager.probe(child)  # This hashes the drafts.
    manager.rewind(child, 11)
    model.advance(child, prompt(3, 6))
    tokens = [*child.chain.tokens, 7]
    assert [model.serve(tokens, contents=[each]) for each in (DOG, CAT)] == [4, 16]


def test_a_rewind_into_a_content_is_refused(model):
    sequence = model.admit(prompt(1, 12), contents=[CAT])
    with pytest.raises(ValueError, match="into its contents"):
        model.manager.rewind(sequence, 9)
    assert len(sequence) == 12


@pytest.mark.parametrize("duplicate", [copy.copy, lambda s: pickle.loads(pickle.dumps(s))])
@pytest.mark.parametrize("hashed_in", [None, 3, 4])
def test_contents_survive_a_copy_another_page_size_and_a_new_salt(model, duplicate, hashed_in):
    model.serve(prompt(1, 18), contents=[CAT])
    model.serve(prompt(1, 14), contents=[CAT], salt="tenant")
    sequence = Sequence(prompt(1, 13), contents=[CAT])
    if hashed_in:
        make_manager(tokens_per_page=hashed_in).probe(sequence)
    other = duplicate(sequence)
    other.extend(prompt(1, 20)[13:])
    assert (model.manager.probe(other), model.manager.probe(sequence)) == (18, 12)
    other.salt = "tenant"
    assert model.manager.probe(other) == 14


def test_events_list_a_content_in_the_page_where_it_starts():
    events = []
    with make_manager(HOST, on_events=events.extend) as manager:
        for content in (CAT, DOG):
            Contents(manager).serve(prompt(1, 12), contents=[content])
        manager.poll()
    assert [event.contents for event in events] == [(), (CAT,), (), (DOG,), ()]
    hashes = [event.hash for event in events]
    assert len(set(hashes)) == 5
    assert [event.parent for event in events] == [None, *(hashes[at] for at in (0, 1, 0, 3))]


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        (CAT, TypeError, "contents must be a list of Contents"),
        ([(6, 10, b"cat")], TypeError, "each of contents must be a Content"),
        ([BIRD], ValueError, "starts at 13, past the 12 tokens"),
    ],
)
def test_wrong_contents_are_named(contents, error, message):
    with pytest.raises(error, match=message):
        Sequence(prompt(1, 12), contents=contents)
