"""Requests that are saved to a store and loaded from it, with a double in vLLM's place."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from kvferry.store.directory import Directory
from kvferry.store.saving import GRACE_S
from tests.integrations.vllm.engines import request, settle
from tests.remote import eventually

WRITTEN, LOADED = [9, 2, 7, 4, 11], [5, 10, 1, 8, 3]


@pytest.fixture
def server(engine, tmp_path):
    return partial(engine, settings={"store": str(tmp_path), "store_timeout_s": 30})


@pytest.fixture
def stall(monkeypatch):
    """Makes one of a directory's methods hang until the event that it returns is set."""
    resume = threading.Event()

    def stall(method):
        real = getattr(Directory, method)
        monkeypatch.setattr(Directory, method, lambda *args: resume.wait(30) and real(*args))
        return resume

    yield stall
    resume.set()


def answer(server, prompt_tokens, total, blocks=WRITTEN, **fields):
    """Run a request whose prompt and answer have `total` tokens, as vLLM would."""
    running = request("w", total, num_prompt_tokens=prompt_tokens, num_computed_tokens=0)
    running.blocks = [list(blocks)]
    server.scheduler.update_state_after_alloc(running, (), 0)
    server.step(w=prompt_tokens)
    for rank in server.ranks:
        rank.write(blocks, range(total - 1))
    vars(running).update({"num_computed_tokens": total - 1} | fields)
    server.scheduler.request_finished(running, running.blocks)
    return server


def count_stored(server, arrived, num_cached=0):
    eventually(lambda: server.scheduler.count_external_tokens(arrived, num_cached) is not None)
    return server.scheduler.count_external_tokens(arrived, num_cached)


def load(server, num_tokens, num_cached=0, **fields):
    arrived = request("r", num_tokens, **fields)
    count_stored(server, arrived, num_cached)
    num_external = server.admit(arrived, num_cached=num_cached)
    settle(server)
    return num_external


def objects(folder):
    return sorted(folder.rglob("*-*of*"), key=lambda file: file.name.split("-")[1:3])


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ({}, {"block_size": 32, "layout": "LBNHC"}),
        ({"tp_size": 2}, {"pp_size": 2}),
        ({"pp_size": 2}, {"tp_size": 4}),
    ],
)
def test_another_server_loads_the_prompt_and_the_answer(server, device, writer, reader):
    settle(answer(server(device=device, **writer), 50, 70))
    later = server(device=device, **reader)
    assert load(later, 80, num_cached=32) == 69 - 32
    assert later.holds_only(range(32, 69))
    assert not later.restarts


def test_a_prompt_is_found_without_its_answer(server):
    settle(answer(server(), 50, 70))
    assert load(server(), 60, all_token_ids=[*range(50), *[0] * 10]) == 50


def test_ranks_with_the_same_planes_store_them_once(server, tmp_path):
    settle(answer(server(tp_size=2, heads=1), 69, 70))
    assert [file.name[-4:] for file in objects(tmp_path)] == ["0of1"]
    later = server(tp_size=2, heads=1)
    assert load(later, 70) == 69
    assert later.holds_only(range(69))


def test_a_window_is_saved_at_the_prompts_end_and_at_the_answers(server):
    windowed = partial(server, lifetime="window", window=20)
    settle(answer(windowed(), 50, 70))
    for length, end in [(80, 69), (60, 49)]:
        later = windowed()
        assert load(later, length) == end
        assert later.holds_only(range(end - 19, end))
        assert LOADED[(end - 20) // 16] in later.uncached


def test_a_window_that_has_lost_a_block_is_not_saved(server, tmp_path):
    writer = server(lifetime="window", window=20)
    settle(answer(writer, 10, 70, blocks=[9, 2, 7, 0, 11]))
    assert not objects(tmp_path)


def test_a_drafters_kv_is_named_by_the_token_after_it(server):
    drafting = partial(server, options={"draft_lookahead": 1})
    settle(answer(drafting(), 50, 70))
    assert load(drafting(), 80) == 69
    assert load(drafting(), 80, all_token_ids=[*range(69), *[0] * 11]) == 49
    assert load(drafting(), 80, all_token_ids=[7, *range(1, 80)]) == 0


def test_rows_of_a_step_that_is_under_way_are_not_saved(server):
    settle(answer(server(), 50, 70, num_computed_tokens=72, num_in_flight_tokens=4))
    assert load(server(), 80) == 68


@pytest.mark.parametrize(
    "fields", [{"status": SimpleNamespace(name="FINISHED_ERROR")}, {"num_nans_in_logits": 1}]
)
def test_a_request_that_went_wrong_is_not_saved(server, tmp_path, fields):
    settle(answer(server(), 50, 70, **fields))
    assert not objects(tmp_path)


def test_a_request_for_the_prompts_logprobs_loads_nothing(server):
    settle(answer(writer := server(), 50, 70))
    sampling = SimpleNamespace(skip_reading_prefix_cache=False, prompt_logprobs=0)
    assert load(writer, 80, sampling_params=sampling) == 0


def test_damage_on_one_rank_restarts_the_request_from_what_all_have_verified(server, tmp_path):
    large = partial(server, tp_size=2, block_size=128)
    settle(answer(large(), 399, 400))
    damaged = next(file for file in objects(tmp_path) if "-399-" in file.name)
    damaged.write_bytes(damaged.read_bytes()[:-68] + b"\xff" * 68)
    later = large()
    assert load(later, 400) == 399
    assert later.restarts == [("r", 256)]
    assert not later.failed
    assert not any(rank.count(-1) for rank in later.ranks)
    misses = [rank.connector.store.take_stats().misses["damaged"] for rank in later.ranks]
    assert sorted(misses) == [0, 1]
    assert count_stored(later, request("r", 400)) == 0


def test_a_slow_lookup_holds_up_nobody_and_a_slow_load_ends_in_computing(server, tmp_path, stall):
    settle(answer(server(), 50, 70))
    later = server(settings={"store": str(tmp_path), "store_timeout_s": 0.5})
    stall("open")
    assert load(later, 80) == 69
    assert (later.restarts, later.failed) == ([("r", 0)], set())
    stall("list")
    assert later.scheduler.count_external_tokens(arrived := request("s", 80), 0) is None
    assert count_stored(later, arrived) == 0
    assert later.lookups.take_stats().misses["too_slow"] == 1


def test_a_request_that_is_aborted_while_it_loads_is_reported_and_not_saved(server, stall):
    settle(answer(server(), 50, 70))
    later, arrived = server(), request("r", 80, num_computed_tokens=69)
    stall("open")
    count_stored(later, arrived)
    later.admit(arrived)
    assert later.step().held
    later.scheduler.request_finished(arrived, [LOADED])
    assert not later.scheduler.has_pending_saves()
    assert not later.step().held
    assert not later.restarts


@pytest.mark.parametrize("who", ["running", "waiting"])
def test_a_slow_save_keeps_its_blocks_until_a_request_needs_them(server, stall, who):
    writer = server(tp_size=2)
    stall("write")

    def run_short():
        if who == "running":
            assert writer.scheduler.ask_for_blocks()
        else:
            writer.scheduler.count_external_tokens(request("short", 8), 0)
        return writer.step()

    answer(writer, 50, 70)
    assert set(+run_short().held_by_saves) == set(WRITTEN)
    writer.now_s += GRACE_S
    assert set(+writer.step().held_by_saves) == set(WRITTEN)
    assert not +run_short().held_by_saves
    assert not writer.scheduler.has_pending_saves()


def test_later_choices_wait_for_the_first_ones_load(server):
    settle(answer(server(), 50, 70))
    later, first, second = server(), request("0_r", 80), request("1_r", 80)
    count_stored(later, first)
    assert later.scheduler.count_external_tokens(second, 0) is None
    later.admit(first)
    assert later.scheduler.count_external_tokens(second, 0) is None
    settle(later)
    assert count_stored(later, second, num_cached=64) == 0


def test_prefill_loads_from_the_store_and_decode_uses_its_ticket(server):
    settle(answer(server(), 50, 70))
    prefill, decode = server(), server()
    arrived = request("r", 70, {"do_remote_decode": True}, num_computed_tokens=69)
    prefill.scheduler.on_new_request(arrived)
    count_stored(prefill, arrived)
    assert prefill.admit(arrived) == 69
    settle(prefill)
    prefill.scheduler.update_state_after_alloc(arrived, (), 0)
    prefill.step(r=1)
    arrived.num_computed_tokens = 70
    handed = request("d", 70, prefill.scheduler.request_finished(arrived, [LOADED]))
    prefill.held["r"] = 1
    prefill.step()
    decode.scheduler.on_new_request(handed)
    assert decode.admit(handed) == 69
    settle(prefill, decode)
    assert decode.holds_only(range(69))
    assert [receipt.num_tokens for receipt in decode.receipts] == [69]
