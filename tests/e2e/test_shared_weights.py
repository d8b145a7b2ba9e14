"""`kvferry serve` with one copy of the weights for both of its workers."""

import functools
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.e2e.servers import eventually, greedy
from tests.tiny_models import reference_tokens, save_llama_8b_config, save_tiny_model

FLAGS = ("--port=0", "--max-batch-size=1", "--max-batch-tokens=64", "--on-handoff-failure=fail")


def share_on_cpu():
    from kvferry.serve import launch

    launch.place_workers = functools.partial(launch.place_workers, share_on_cpu=True)


def mappings_of(pid, name):
    return [each for each in psutil.Process(pid).memory_maps(grouped=False) if name in each.path]


def wait_for_successor(server, dead):
    def has_come():
        return any(each.ready and each.pid != dead.pid for each in server.workers(dead.role))

    eventually(has_come, 120, lambda: server.output)


def kill_each_worker_in_turn(server, prompt):
    """The other must go on: decode with its stream, and prefill with the next prompt."""
    prefill, decode = server.workers()
    body = greedy(prompt, 400, stream_options={"include_usage": True})
    with server.stream(body) as response:
        pieces = response.iter_bytes()
        next(pieces)
        os.kill(prefill.pid, signal.SIGKILL)
        assert b'"completion_tokens":400' in b"".join(pieces)
    wait_for_successor(server, prefill)
    assert server.status("decode").pid == decode.pid

    prefill = server.status("prefill")
    os.kill(decode.pid, signal.SIGKILL)
    wait_for_successor(server, decode)
    assert server.status("prefill").pid == prefill.pid


def test_workers_map_one_copy_and_either_restarts_without_the_checkpoint(
    servers, tmp_path, new_prompt
):
    model, prompt = save_tiny_model(tmp_path / "model"), new_prompt(40)
    flags = (*FLAGS, "--device=cpu", "--cache-tokens=2048")
    server = servers.run("serve", model, *flags, prepare=share_on_cpu)
    expected = reference_tokens(model, prompt, 8)
    assert server.tokens(prompt) == expected
    Path(model, "model.safetensors").unlink()

    kill_each_worker_in_turn(server, prompt)
    assert server.tokens(prompt) == expected
    assert server.status("decode").handoffs.completed == 1
    for worker in server.workers():
        (mapping,) = mappings_of(worker.pid, "kvferry-shared")
        assert mapping.perms == "r--s"
        assert mapping.pss == mapping.size // 2  # the kernel bills each for half of every page


@pytest.mark.gpu
def test_a_pair_serves_and_restarts_with_weights_that_fill_over_half_of_the_card(
    servers, tmp_path, new_prompt
):
    """The caches take all the rest, so the card must not be in use by another test."""
    import torch

    free_bytes, _ = torch.cuda.mem_get_info(0)
    column_bytes = 32 * 3 * 4096 * 2  # of all the layers' MLPs
    width = free_bytes // 2 // column_bytes // 1024 * 1024 + 1024
    model = save_llama_8b_config(tmp_path / "model", intermediate_size=width)
    flags = (*FLAGS, "--device=cuda:0", "--load-format=dummy", "--max-model-len=512")
    server, prompt = servers.run("serve", model, *flags), new_prompt(40)
    expected = server.tokens(prompt)

    kill_each_worker_in_turn(server, prompt)
    assert server.tokens(prompt) == expected
    assert server.status("decode").handoffs.completed == 1
    server.kill()
    eventually(lambda: torch.cuda.mem_get_info(0)[0] > 0.95 * free_bytes, 20)
