"""What the Ray launcher does without a cluster. `tests/e2e/test_ray.py` runs it on one."""

import os

from kvferry.integrations.ray_launcher import _with_absolute_paths, _WorkerActor
from kvferry.serve.config import WorkerConfig
from kvferry.transport import load_key


def test_an_actor_passes_on_the_key_without_pythons_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    key = load_key(None)
    key_file = _WorkerActor(WorkerConfig(model="model"), key)._config.key_file
    assert load_key(key_file) == key
    os.close(int(os.path.basename(key_file)))


def test_relative_paths_are_resolved_before_they_reach_an_actor(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    local = _with_absolute_paths(WorkerConfig(model="model", store="kv", disk_cache_dir="disk"))
    paths = [str(tmp_path / name) for name in ("model", "kv", "disk")]
    assert [local.model, local.store, local.disk_cache_dir] == paths
    for store in ("s3://bucket/prefix", "~/kv", None):
        config = WorkerConfig(model="hub/model", store=store)
        assert _with_absolute_paths(config) == config
