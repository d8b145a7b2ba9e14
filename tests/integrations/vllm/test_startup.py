"""What the connector reads from vLLM's configuration, and what it refuses."""

import json
import logging
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvferry.errors import KVFerryError
from kvferry.integrations import vllm as package
from kvferry.integrations.vllm.identity import identify_for_store, identify_media, identify_model
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import total_heads
from kvferry.integrations.vllm.support import check_config, check_tables, why_no_store
from kvferry.integrations.vllm.tables import BlockTable
from kvferry.integrations.vllm.versions import check_hooks, checking_version, read_tables


def config(model="model", *, hf=(), drafter=None, load_format="auto", cache_dir=None, **changes):
    flags = "is_encoder_decoder enable_sleep_mode enable_cumem_allocator use_replayssm"
    fields = dict.fromkeys(flags.split(), False) | {
        "model": str(model),
        "model_weights": "",
        "revision": None,
        "architecture": "JambaForCausalLM",
        "dtype": "float32",
        "quantization": None,
        "cache_dtype": "auto",
        "hf_config": SimpleNamespace(to_dict=lambda: {"_name_or_path": str(model), **dict(hf)}),
        "hf_text_config": SimpleNamespace(to_dict=lambda: dict(hf)),
        "get_total_num_kv_heads": lambda: 2,
        "runner_type": "generate",
        "is_diffusion": False,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": False,
        "disable_sliding_window": False,
        "multimodal_config": None,
        "device_type": "cpu",
        "tensor_parallel_size": 1,
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
    }
    every = SimpleNamespace(**fields | changes)
    return SimpleNamespace(
        model_config=every,
        parallel_config=every,
        cache_config=every,
        device_config=every,
        scheduler_config=every,
        weight_transfer_config=None,
        num_prefill_lookahead_tokens=1,
        speculative_config=drafter and SimpleNamespace(method=drafter),
        load_config=SimpleNamespace(load_format=load_format, download_dir=cache_dir),
    )


def group_with_spec(kind, **changes):
    """As vLLM has it up to 0.34."""
    fields = {"block_size": 16, "sliding_window": 24, "tokens_per_state": 1} | changes
    spec = type(kind, (), fields)()
    return SimpleNamespace(kv_cache_spec=spec, layer_names=["a", "b"], enable_kv_transfer=True)


def group_with_manager(kind):
    return SimpleNamespace(
        kv_cache_specs=dict.fromkeys("ab", SimpleNamespace(tokens_per_state=1)),
        manager_cls=type(kind, (), {}),
        manager_config=SimpleNamespace(params=SimpleNamespace(sliding_window=24)),
        block_size=16,
        enable_kv_transfer=True,
    )


@pytest.fixture
def tables_of(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.35.0"))
    return lambda *groups: read_tables(SimpleNamespace(kv_cache_groups=groups))


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    for shard in "ab":
        (folder / f"{shard}.safetensors").write_bytes(shard.encode() * 1000)
    return folder


def test_importing_kvferry_or_the_connectors_package_does_not_import_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('vLLM was imported')")
    code = "import kvferry.cli, kvferry.integrations.vllm.scheduler"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "runs inside vLLM 0.32"),
        (SimpleNamespace(__version__="0.31.2"), "does not support vLLM 0.31.2"),
        (SimpleNamespace(__version__="0.40.0"), r"does not support vLLM 0.40.0 \(No module"),
    ],
)
def test_a_vllm_that_is_missing_too_old_or_too_different_is_named(monkeypatch, module, message):
    for name in [name for name in sys.modules if name.startswith("vllm.") or "vllm.conn" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "vllm", module)
    with pytest.raises(KVFerryError, match=message):
        _ = package.KVFerryConnector


def test_a_later_vllm_is_tried_with_a_warning_unless_a_hook_has_gone(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.0rc1+cpu"))
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with checking_version():
        check_hooks(Mock())
    assert "is untested in 0.36.0rc1" in caplog.text
    lacking = Mock()
    del lacking.on_new_request
    with pytest.raises(KVFerryError, match=r"vLLM 0.36.*on_new_request"), checking_version():
        check_hooks(lacking)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_encoder_decoder": True}, "an encoder-decoder"),
        ({"decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
        ({"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"enable_sleep_mode": True}, "--enable-sleep-mode"),
        ({"use_replayssm": True}, "--use-replayssm"),
    ],
)
def test_unsupported_models_and_flags_are_named(changes, message):
    check_config(config(), "cuda")
    with pytest.raises(KVFerryError, match=message):
        check_config(config(**changes), "cuda")


def test_an_unsupported_platform_is_named():
    with pytest.raises(KVFerryError, match="the rocm platform"):
        check_config(config(), "rocm")


@pytest.mark.parametrize(
    ("group", "suffix"), [(group_with_spec, "Spec"), (group_with_manager, "Manager")]
)
def test_both_forms_of_a_group_give_the_same_table(tables_of, group, suffix):
    tables = tables_of(*(group(k + suffix) for k in ("FullAttention", "SlidingWindow", "Mamba")))
    check_tables(tables)
    assert [(each.lifetime, each.window, each.block_size, *each.specs) for each in tables] == [
        ("full", None, 16, "a", "b"),
        ("window", 24, 16, "a", "b"),
        ("state", None, 16, "a", "b"),
    ]


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (group_with_spec("ChunkedLocalAttentionSpec"), "--disable-hybrid-kv-cache-manager"),
        (group_with_manager("CircularBufferManager"), "a KV cache group of CircularBufferManager"),
        (group_with_spec("MLAAttentionSpec", tokens_per_state=4), "compresses several tokens"),
    ],
)
def test_unsupported_caches_are_named(tables_of, refused, message):
    with pytest.raises(KVFerryError, match=message):
        check_tables(tables_of(group_with_spec("FullAttentionSpec"), refused))


@pytest.mark.parametrize(
    "bad", [{"lease": 5}, {"lease_s": 0}, {"transport": "rdma"}, {"port": "1"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(KVFerryError, match=f"kv_connector_extra_config: .*{next(iter(bad))}`"):
        Settings.read(bad)


def test_a_stores_size_is_bytes_or_text():
    sizes = [Settings.read({"store": "kv", "store_size": each}) for each in (2048, "2KiB")]
    assert [each.store_size_bytes for each in sizes] == [2048, 2048]
    for bad in ({"store": "kv", "store_size": "big"}, {"store": "kv", "store_size": 0}):
        with pytest.raises(KVFerryError, match="kv_connector_extra_config: store_size"):
            Settings.read(bad)
    with pytest.raises(KVFerryError, match="but store is not"):
        Settings.read({"store_size": 2048})


def test_what_keeps_a_server_out_of_the_store_is_named():
    state = [BlockTable("state", 16, None, {})]
    assert not why_no_store(config(), state)
    assert not why_no_store(config(drafter="ngram"), [])
    assert "recurrent state under speculative" in why_no_store(config(drafter="ngram"), state)
    assert "neither chunked prefill" in why_no_store(config(enable_chunked_prefill=False), [])
    assert "does not generate" in why_no_store(config(runner_type="pooling"), [])


def test_the_store_tells_apart_releases_drafters_and_shards_of_dummy_weights(checkpoint):
    def identify(configured, version="0.35.0"):
        return identify_for_store(configured, "model", None, version)

    assert identify(config()) == identify(config(tensor_parallel_size=2), "0.35.1")
    drafted = config(drafter="eagle")
    drafted.speculative_config.draft_model_config = config(checkpoint).model_config
    ids = [identify(config()), identify(config(), "0.34.0"), identify(drafted)]
    (checkpoint / "b.safetensors").write_bytes(b"other")
    ids.append(identify(drafted))
    ids += [identify(config(load_format="dummy", tensor_parallel_size=n)) for n in (1, 2)]
    assert len(set(ids)) == len(ids)


def test_each_rank_has_ports_of_its_own():
    addresses = [Settings(port=7000).address(rank) for rank in range(2)]
    assert [(each.port, each.data_port) for each in addresses] == [(7000, 7001), (7003, 7004)]
    assert (Settings().address(1).port, Settings().address(1).data_port) == (0, 0)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("127.0.0.1", None)),
        ({"host": "127.0.0.2", "advertised_host": "near"}, ("127.0.0.2", "near")),
        ({"host": "192.0.2.1", "advertised_host": "far"}, ("127.0.0.9", None)),
    ],
)
def test_a_rank_on_another_machine_listens_on_its_own_address(given, expected):
    settings = Settings.read(given).across_machines("127.0.0.9")
    assert (settings.host, settings.advertised_host) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hf": {"num_key_value_heads": 2, "num_attention_heads": 8}, "drafter": "ngram"}, 2),
        ({"hf": {"num_key_value_heads": 2, "swa_num_key_value_heads": 4}}, None),
        ({"hf": {"block_configs": [{"attention": {"n_heads_in_group": 8}}]}}, None),
        ({"drafter": "eagle"}, None),
    ],
)
def test_the_number_of_heads_is_known_only_if_no_layer_may_have_another(changes, expected):
    assert total_heads(config(**changes), []) == expected


def test_longrope_makes_another_model_past_its_original_length():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
    short, long, longer = (
        identify_model(config(hf={"rope_parameters": rope}, max_model_len=length), "weights")
        for length in (4096, 4097, 9000)
    )
    assert short != long == longer


def test_a_model_is_the_same_at_any_path_and_in_the_hubs_cache(checkpoint, tmp_path):
    repository, commit = tmp_path / "hub" / "models--harbour--ferry", "c" * 40
    copy = shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    # vLLM downloads only the shards that the index names, though a repository may have more.
    names = "a.safetensors", "b.safetensors", "consolidated.safetensors"
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in names}}
    (repository / "trees").mkdir()
    (repository / "trees" / f"{commit}.json").write_text(json.dumps(listing))
    configs = config(checkpoint), config(copy), config("harbour/ferry", cache_dir=tmp_path / "hub")
    assert len({identify_model(each, None) for each in configs}) == 1


def test_one_changed_weight_or_setting_makes_another_model(checkpoint):
    changes = {}, {"hf": {"rope_theta": 1}}, {"cache_dtype": "fp8"}, {"load_format": "dummy"}
    identities = {identify_model(config(checkpoint, **each), None) for each in changes}
    (checkpoint / "b.safetensors").write_bytes(b"b" * 999 + b"c")
    identities.add(identify_model(config(checkpoint), None))
    assert len(identities) == len(changes) + 1


def test_images_are_known_by_their_hashes_and_by_the_settings_that_process_them():
    def media_id(cache_gb=4, **kwargs):
        media = SimpleNamespace(mm_processor_cache_gb=cache_gb, mm_processor_kwargs=kwargs)
        return identify_media(config(multimodal_config=media))

    assert media_id(a=1, b=2) == media_id(b=2, a=1) != media_id()
    assert media_id(cache_gb=0) is None


def test_weights_that_are_not_in_files_need_a_name():
    streamed = config("s3://bucket/model")
    with pytest.raises(KVFerryError, match="set weights_id"):
        identify_model(streamed, None)
    assert identify_model(streamed, "monday") != identify_model(streamed, "tuesday")
