"""However a request ends, vLLM gets its blocks back, and hears of it as it expects to."""

import time
from types import SimpleNamespace

import pytest

from kvferry.handoff import Cause
from kvferry.serve.router.jobs import name_ticket_version
from tests.integrations.vllm.engines import hand_off, request, settle
from tests.remote import eventually


@pytest.fixture
def pair(engine):
    return engine(loads=False), engine(sends=False)


def arrive(decode, *arguments, **fields):
    arrived = request(*arguments, **fields)
    decode.scheduler.on_new_request(arrived)
    return arrived


def test_a_full_local_hit_frees_prefill_and_moves_nothing(pair):
    prefill, decode = pair
    assert hand_off(prefill, decode, 33, num_cached=32) == 0
    assert [receipt.size_bytes for receipt in prefill.receipts] == [0]
    assert decode.holds_only([])


def test_an_unclaimed_ticket_expires_but_that_of_a_queued_request_does_not(engine):
    prefill, decode = engine(settings={"lease_s": 2}), engine()
    queued = arrive(decode, "d", 40, prefill.prefill("queued", 40))
    decode.step()
    prefill.prefill("unclaimed", 40)
    eventually(lambda: "unclaimed" not in prefill.step().held)
    assert prefill.causes == [Cause.LEASE_EXPIRED]
    decode.admit(queued)
    settle(prefill, decode)
    assert decode.holds_only(range(39))


@pytest.mark.parametrize("stage", ["rejected", "arrived", "queued", "loading", "loaded"])
def test_an_abort_at_any_stage_frees_both_sides(engine, stage):
    prefill, decode = engine(), engine(tp_size=2)
    params = prefill.prefill("p", 40)
    if stage == "rejected":
        arrived = arrive(decode, "d", 1, params, abort_immediately=True)
    else:
        arrived = arrive(decode, "d", 40, params)
    if stage == "queued":
        decode.step()
    if stage in ("loading", "loaded"):
        decode.admit(arrived)
    if stage == "loaded":
        settle(decode)
    arrived.status.name = "FINISHED_ABORTED"
    assert decode.scheduler.request_finished(arrived, []) is None
    settle(decode, prefill)
    assert set(prefill.causes) == (set() if stage == "loaded" else {Cause.CANCELLED})


def test_a_failure_in_the_queue_is_reported_once_the_request_loads_and_not_retried(pair):
    prefill, decode = pair
    arrived = arrive(decode, "d", 40, prefill.prefill("p", 40))
    decode.step()
    prefill.close()
    eventually(lambda: decode.step().causes)
    assert not decode.failed
    decode.admit(arrived)
    settle(decode)
    assert decode.failed == {"d"}
    assert decode.admit(arrived) == 0


def test_a_ticket_is_bound_to_all_that_the_kv_depends_on(pair):
    prefill, decode = pair
    image = {"mm_features": [SimpleNamespace(identifier="a cat")]}
    others = [
        {"first_token": 1},
        {"cache_salt": "tenant"},
        {"lora_request": SimpleNamespace(lora_name="sql")},
        {"mm_features": [SimpleNamespace(identifier="a dog")]},
    ]
    for number, other in enumerate(others):
        params = prefill.prefill("p", 40, **image)
        decode.admit(arrive(decode, f"d{number}", 40, params, **image | other))
        settle(decode, prefill)
    assert len(decode.failed) == len(others)
    assert set(decode.causes) == {Cause.BAD_TICKET}
    assert decode.holds_only([])


def test_a_prompt_with_an_image_that_vllm_has_not_hashed_is_computed_by_decode(engine):
    hashing, counting = engine(), engine(options={"media_id": None})
    image = {"mm_features": [SimpleNamespace(identifier="renderer0-mm-1-image-0")]}
    assert counting.prefill("p", 40, **image) is None
    assert (
        counting.admit(arrive(counting, "d", 40, hashing.prefill("p", 40, **image), **image)) == 0
    )
    settle(counting, hashing)
    assert not counting.failed
    assert hand_off(hashing, counting, 40) == 39


def test_other_settings_for_images_stop_only_the_hand_offs_of_images(engine):
    prefill, decode = engine(), engine(options={"media_id": "not normalized"})
    assert hand_off(prefill, decode, 40) == 39
    image = {"mm_features": [SimpleNamespace(identifier="a cat")]}
    decode.admit(arrive(decode, "image", 40, prefill.prefill("p", 40, **image), **image))
    settle(decode, prefill)
    assert (decode.failed, decode.causes) == ({"image"}, [Cause.BAD_TICKET])


def test_damaged_tickets_and_those_of_another_key_are_failed_loads(engine, tmp_path):
    (key_file := tmp_path / "key").write_text("another deployment's key")
    prefill, decode = engine(settings={"key_file": str(key_file)}), engine()
    tickets = prefill.prefill("p", 40)["ticket"], "", "AAAA", 7, ["ticket"]
    for number, ticket in enumerate(tickets):
        params = {"do_remote_prefill": True, "ticket": ticket}
        decode.admit(arrive(decode, f"d{number}", 40, params))
    settle(decode)
    assert len(decode.failed) == len(tickets)
    assert set(decode.causes) == {Cause.BAD_TICKET}


def test_blocks_that_change_after_prefill_fail_the_checksum(pair):
    prefill, decode = pair
    changed = arrive(decode, "d", 40, prefill.prefill("p", 40))
    later = arrive(decode, "later", 40, prefill.prefill("later", 40))
    decode.admit(later)  # checksums are taken in order, so now those of "p" are too
    settle(decode)
    prefill.ranks[0].write((2, 9), range(32))
    decode.admit(changed)
    settle(decode)
    assert (decode.failed, decode.causes) == ({"d"}, [Cause.CORRUPT])


def test_other_weights_are_a_failed_load_that_frees_prefill(engine):
    prefill, decode = engine(), engine(model_id="tuned")
    hand_off(prefill, decode, 40)
    assert (decode.failed, decode.causes) == ({"d"}, [Cause.MISMATCH])


@pytest.mark.parametrize(
    "proxy",
    [dict, name_ticket_version, lambda p: {"do_remote_prefill": True, "ticket": p["ticket"]}],
    ids=["unchanged", "our router", "ticket alone"],
)
def test_a_ticket_of_our_version_loads_through_any_proxy(pair, proxy):
    prefill, decode = pair
    assert decode.admit(arrive(decode, "d", 40, proxy(prefill.prefill("p", 40)))) == 39
    settle(decode, prefill)
    assert decode.holds_only(range(39))


def test_a_ticket_of_another_version_is_no_load_at_all_and_is_logged_once(pair, caplog):
    prefill, decode = pair
    params = prefill.prefill("p", 40)
    params["handoff_protocol"] += 1
    for number, passed_on in enumerate((params, name_ticket_version(params))):
        assert decode.admit(arrive(decode, f"d{number}", 40, passed_on)) == 0
    assert not decode.scheduler.take_commands()
    assert caplog.text.count(f"speaks version {params['handoff_protocol']}") == 1


def test_later_choices_wait_for_the_first_ones_load(pair):
    prefill, decode = pair
    params = prefill.prefill("p", 40)
    first, second, eleventh = (arrive(decode, f"{n}_cmpl-1", 40, params) for n in (0, 1, 10))
    assert decode.scheduler.count_external_tokens(second, 0) is None
    decode.admit(first)
    assert decode.scheduler.count_external_tokens(eleventh, 0) is None
    settle(decode, prefill)
    assert decode.admit(second) == decode.admit(eleventh) == 0
    assert not decode.step().causes


def test_prefill_keeps_no_blocks_that_could_never_be_fetched(pair):
    prefill, decode = pair
    assert prefill.prefill("one token", 1) is None
    assert prefill.prefill("aborted", 40, status=SimpleNamespace(name="FINISHED_ABORTED")) is None
    assert prefill.prefill("preempted", 40, num_computed_tokens=0) is None
    assert prefill.prefill("embeddings", 40, prompt_embeds=object()) is None
    assert prefill.scheduler.request_finished(request("ordinary", 40), [1, 2, 3]) is None
    assert decode.prefill("not a producer", 40) is None


def test_a_server_that_only_produces_declines_a_ticket(pair):
    prefill, _ = pair
    assert prefill.admit(arrive(prefill, "d", 40, prefill.prefill("p", 40))) == 0
    settle(prefill)
    assert prefill.causes == [Cause.CANCELLED]


def test_an_idle_step_waits_for_a_load_and_for_nothing_else(pair):
    prefill, decode = pair
    worker, started = decode.ranks[0].connector, time.monotonic()
    assert not worker.take_finished(wait_s=100).loaded
    decode.admit(arrive(decode, "d", 40, prefill.prefill("p", 40)))
    worker.run(decode.scheduler.take_commands())
    assert worker.take_finished(wait_s=100).loaded == {"d"}
    assert time.monotonic() - started < 100


def foretold(prefill, label="label"):
    return {"do_remote_prefill": True, "source": prefill.source, "label": label}


def begin_prefill(prefill, request_id="p", label="label", **fields):
    running = arrive(prefill, request_id, 40, {"do_remote_decode": True, "label": label}, **fields)
    prefill.admit(running)
    prefill.step()
    return running


def end_prefill(prefill, running, blocks=(9, 2, 7)):
    for rank in prefill.ranks:
        rank.write(blocks, range(40))
    if prefill.scheduler.request_finished(running, [list(blocks)]):
        prefill.held[running.request_id] = len(prefill.ranks)


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_with_a_label_decode_waits_for_a_prefill_longer_than_the_lease(engine, first):
    prefill, decode = engine(tp_size=2, settings={"lease_s": 1}), engine()
    if first == "prefill":
        running = begin_prefill(prefill)
    decode.admit(arrive(decode, "d", 40, foretold(prefill)))
    decode.step()
    if first == "decode":
        running = begin_prefill(prefill)
    time.sleep(1.5)
    assert decode.step().held
    end_prefill(prefill, running)
    settle(prefill, decode)
    assert decode.holds_only(range(39))
    assert not prefill.causes + decode.causes


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_one_label_for_two_prompts_is_a_failed_load_at_once(pair, first):
    prefill, decode = pair
    hand_off(prefill, decode, 33, num_cached=32)  # they have met, so the claim goes out at once
    if first == "prefill":
        running = begin_prefill(prefill)
    decode.admit(arrive(decode, "other", 40, foretold(prefill), first_token=1))
    decode.step()
    if first == "decode":
        time.sleep(0.2)
        running = begin_prefill(prefill)
    end_prefill(prefill, running)
    settle(prefill, decode)
    assert (decode.failed, decode.causes) == ({"other"}, [Cause.BAD_TICKET])
    assert decode.holds_only([])


def test_an_aborted_prefill_fails_the_load_that_waits_for_it(pair):
    prefill, decode = pair
    running = begin_prefill(prefill, status=SimpleNamespace(name="FINISHED_ABORTED"))
    decode.admit(arrive(decode, "d", 40, foretold(prefill)))
    end_prefill(prefill, running)
    settle(prefill, decode)
    assert decode.causes == [Cause.CANCELLED]


def test_prefill_keeps_no_blocks_for_a_decode_that_left_while_it_ran(pair):
    prefill, decode = pair
    running = begin_prefill(prefill)
    arrive(decode, "d", 1, foretold(prefill), abort_immediately=True)
    decode.step()
    eventually(lambda: prefill.step().causes)
    end_prefill(prefill, running)
    assert not prefill.step().held


def test_a_label_that_is_used_twice_harms_neither_the_first_request_nor_the_server(pair):
    prefill, decode = pair
    first, second = begin_prefill(prefill), begin_prefill(prefill, "again")
    end_prefill(prefill, second, blocks=(0, 1, 3))
    assert not prefill.step().held
    end_prefill(prefill, first)
    decode.admit(arrive(decode, "d", 40, foretold(prefill)))
    settle(prefill, decode)
    assert decode.holds_only(range(39))


@pytest.mark.parametrize("source", ["", "AAAA", 7])
def test_a_damaged_source_is_a_failed_load(pair, source):
    prefill, decode = pair
    decode.admit(arrive(decode, "d", 40, foretold(prefill) | {"source": source}))
    settle(decode)
    assert decode.causes == [Cause.BAD_TICKET]
