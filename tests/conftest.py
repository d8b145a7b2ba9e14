import atexit
import gc
import os

import pytest

# The interpreter must be chosen before Triton is first imported.
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Test processes share cores. An idle OpenMP thread that spins takes a core from the thread that it
# waits for, which makes a tiny model several times slower. This must be set before torch loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million lasting objects. Keep the garbage collector from walking them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise Triton's bindings report frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_default_key(tmp_path_factory):
    """Keep the per-user key, which tests and their child processes make, out of the real home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    from kvferry.memory import Device

    return Device.parse(request.param)
