import asyncio

import pytest

from kvferry.errors import KVFerryError
from kvferry.serve import doctor
from kvferry.transport import load_key
from tests.serve.worker.harness import running
from tests.tiny_models import save_tiny_model


def verdicts():
    return {finding.subject: finding for finding in doctor.check_machine(load_key())}


def test_a_problem_comes_with_its_way_out(monkeypatch, capsys):
    findings = doctor.check_machine(load_key())
    assert next(each for each in findings if each.subject == "shared memory").verdict == "ok"

    def fail(*_):
        raise OSError("Unix sockets are forbidden")

    monkeypatch.setattr("kvferry.transport.node.Node.listen_on_host", fail)
    monkeypatch.setattr("resource.getrlimit", lambda _: (256, 256))
    assert not doctor.run_doctor([], None)
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("forbidden", "--transport tcp", "ulimit -Hn"))


def test_a_low_soft_limit_of_open_files_needs_no_advice(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (1024, 20_000))
    assert verdicts()["open files"].verdict == "ok"


@pytest.mark.gpu
def test_a_copy_is_verified_for_each_pair_of_gpus():
    found = verdicts()
    assert (found["VMM cuda:0"].verdict, found["cuda:0 to cuda:0"].verdict) == ("ok", "ok")


def test_two_workers_are_checked_as_a_pair(tmp_path):
    model, other = (save_tiny_model(tmp_path / str(seed), "llama", seed=seed) for seed in (0, 1))
    with (
        running(model, "prefill") as prefill,
        running(model, "decode") as decode,
        running(other, "decode") as stranger,
    ):

        def check(worker, key=None):
            return asyncio.run(doctor.check_workers(prefill.url, worker.url, key or load_key()))

        assert (check(decode).verdict, "by local ran at" in check(decode).detail) == ("ok", True)
        assert "model_id" in check(stranger).detail
        assert "wrong key" in check(decode, b"not the workers' key").detail
    assert check(decode).verdict == "problem"
    with pytest.raises(KVFerryError, match="not 1"):
        doctor.run_doctor([prefill.url], None)
