"""What the Ray launcher does without a cluster. `tests/e2e/test_ray.py` runs it on one."""

import os

from kvferry.integrations.ray_launcher import _WorkerActor
from kvferry.serve.config import WorkerConfig
from kvferry.transport import load_key


def test_an_actor_passes_on_the_key_without_pythons_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    key = load_key(None)
    key_file = _WorkerActor(WorkerConfig(model="model"), key)._config.key_file
    assert load_key(key_file) == key
    os.close(int(os.path.basename(key_file)))
