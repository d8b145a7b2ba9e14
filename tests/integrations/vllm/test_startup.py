"""What the connector reads from vLLM's configuration, and what it refuses."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvferry.errors import KVFerryError
from kvferry.integrations import vllm as package
from kvferry.integrations.vllm.identity import identify_model
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.support import check_cache, check_config


def config(model="model", *, hf=(), drafter=None, load_format="auto", cache_dir=None, **changes):
    flags = (
        "is_hybrid is_attention_free is_encoder_decoder enable_sleep_mode enable_cumem_allocator"
    )
    fields = dict.fromkeys(flags.split(), False) | {
        "model": str(model),
        "model_weights": "",
        "revision": None,
        "architecture": "JambaForCausalLM",
        "dtype": "float32",
        "quantization": None,
        "cache_dtype": "auto",
        "hf_config": SimpleNamespace(to_dict=lambda: {"_name_or_path": str(model), **dict(hf)}),
        "decode_context_parallel_size": 1,
        "prefill_context_parallel_size": 1,
    }
    every = SimpleNamespace(**fields | changes)
    return SimpleNamespace(
        model_config=every,
        parallel_config=every,
        cache_config=every,
        load_config=SimpleNamespace(load_format=load_format, download_dir=cache_dir),
        speculative_config=drafter and SimpleNamespace(method=drafter),
    )


def cache(*kinds, quantization="NONE", **changes):
    fields = {"num_head_slots": None, "tokens_per_state": 1} | changes
    fields["kv_quant_mode"] = SimpleNamespace(name=quantization)
    groups = [SimpleNamespace(kv_cache_spec=type(kind, (), fields)()) for kind in kinds]
    return SimpleNamespace(kv_cache_groups=groups)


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
        (SimpleNamespace(__version__="0.320.0"), "does not support vLLM 0.320.0"),
    ],
)
def test_a_missing_vllm_or_another_series_is_named(monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, "vllm", module)
    with pytest.raises(KVFerryError, match=message):
        _ = package.KVFerryConnector


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_hybrid": True}, "JambaForCausalLM, a hybrid"),
        ({"is_encoder_decoder": True}, "an encoder-decoder"),
        ({"decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
        ({"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"enable_sleep_mode": True}, "--enable-sleep-mode"),
        ({"drafter": "eagle"}, "speculative decoding by eagle"),
    ],
)
def test_unsupported_models_and_flags_are_named(changes, message):
    check_config(config(drafter="ngram"), "cuda")
    with pytest.raises(KVFerryError, match=message):
        check_config(config(**changes), "cuda")


def test_an_unsupported_platform_is_named():
    with pytest.raises(KVFerryError, match="the rocm platform"):
        check_config(config(), "rocm")


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (cache("FullAttentionSpec", "MambaSpec"), "FullAttentionSpec and MambaSpec"),
        (cache("UniformTypeKVCacheSpecs"), "UniformTypeKVCacheSpecs"),
        (cache("SlidingWindowSpec"), "--disable-sliding-window"),
        (cache("FullAttentionSpec", num_head_slots=2), "packs heads or tokens"),
        (cache("MLAAttentionSpec", tokens_per_state=4), "packs heads or tokens"),
        (cache("FullAttentionSpec", quantization="NVFP4"), "NVFP4"),
    ],
)
def test_unsupported_caches_are_named(refused, message):
    check_cache(cache("MLAAttentionSpec", quantization="FP8_PER_TENSOR"))
    with pytest.raises(KVFerryError, match=message):
        check_cache(refused)


@pytest.mark.parametrize(
    "bad", [{"lease": 5}, {"lease_s": 0}, {"transport": "rdma"}, {"port": "1"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(KVFerryError, match=f"kv_connector_extra_config: .*{next(iter(bad))}`"):
        Settings.read(bad)


def test_each_rank_has_ports_of_its_own():
    addresses = [Settings(port=7000).address(rank) for rank in range(2)]
    assert [(each.port, each.data_port) for each in addresses] == [(7000, 7001), (7003, 7004)]
    assert (Settings().address(1).port, Settings().address(1).data_port) == (0, 0)


def test_a_model_is_the_same_at_any_path_and_in_the_hubs_cache(checkpoint, tmp_path):
    repository, commit = tmp_path / "hub" / "models--harbour--ferry", "c" * 40
    copy = shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    configs = config(checkpoint), config(copy), config("harbour/ferry", cache_dir=tmp_path / "hub")
    assert len({identify_model(each, None) for each in configs}) == 1


def test_one_changed_weight_or_setting_makes_another_model(checkpoint):
    changes = {}, {"hf": {"rope_theta": 1}}, {"cache_dtype": "fp8"}, {"load_format": "dummy"}
    identities = {identify_model(config(checkpoint, **each), None) for each in changes}
    (checkpoint / "b.safetensors").write_bytes(b"b" * 999 + b"c")
    identities.add(identify_model(config(checkpoint), None))
    assert len(identities) == len(changes) + 1


def test_weights_that_are_not_in_files_need_a_name():
    streamed = config("s3://bucket/model")
    with pytest.raises(KVFerryError, match="set weights_id"):
        identify_model(streamed, None)
    assert identify_model(streamed, "monday") != identify_model(streamed, "tuesday")
