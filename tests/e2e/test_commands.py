"""`kvferry generate` and `kvferry serve`, as a user runs them."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.e2e.servers import chunks_of, eventually, greedy, is_running, tokens_of
from tests.tiny_models import reference_tokens

ON_CPU = ("--device", "cpu", "--cache-tokens", "4096")


def generate(*arguments):
    command = [sys.executable, "-m", "kvferry", "generate", *arguments, *ON_CPU]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_generate_applies_the_chat_template_and_prints_one_json_object(tiny_model):
    from transformers import AutoTokenizer

    texts = ["Où est le bac ?", "How wide is the river?"]
    prompts = [f"--prompt={text}" for text in texts]
    answers = json.loads(generate(tiny_model, *prompts, "--max-tokens=6", "--json"))["answers"]

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    for text, answer in zip(texts, answers, strict=True):
        prompt = tokenizer(f"<|user|>{text}<|end|><|assistant|>")["input_ids"]
        assert answer["token_ids"] == reference_tokens(tiny_model, prompt, 6, ignore_eos=False)
        assert 0 < answer["handoff"]["tokens"] <= answer["prompt_tokens"] == len(prompt)
        assert answer["handoff"]["bytes"] > 0
        assert answer["handoff"]["transport"] == "local"


def test_generate_reports_the_handoff_of_token_ids(tiny_model):
    output = generate(tiny_model, "--load-format=dummy", "--prompt=[5, 6, 7]", "--transport=tcp")
    assert re.search(r"3 of 3 prompt tokens moved, 1.5 kB over the tcp transport in \S+ ms", output)


def serve(servers, model, *flags):
    return servers.run("serve", model, "--port", 0, *ON_CPU, *flags, fork=False)


def family_of(server):
    return [child.pid for child in psutil.Process(server.pid).children(recursive=True)]


def test_every_process_warns_of_a_key_file_that_others_can_read(servers, tiny_model, tmp_path):
    (key := tmp_path / "shared.key").write_text("a key that anyone on this machine can read")
    key.chmod(0o644)
    worker = servers.worker("decode", "--key-file", key)
    router = servers.router([], [worker], "--key-file", key)
    for server in (worker, router, serve(servers, tiny_model, "--colocated", "--key-file", key)):
        assert re.search(rf"WARNING .* chmod 600 {key}", server.wait_ready().output)


def test_serve_replaces_a_dead_worker_and_drains_on_sigterm(servers, tiny_model, new_prompt):
    server = serve(servers, tiny_model)
    assert server.get("/health").status_code == 200
    assert "loading weights" in server.output
    before = server.status("prefill")
    os.kill(before.pid, signal.SIGKILL)

    prompt = new_prompt(40)
    assert server.tokens(prompt) == reference_tokens(tiny_model, prompt, 8)
    eventually(lambda: server.status("prefill").pid != before.pid, 120)
    eventually(lambda: not server.status("decode").local_prefill_reason, 120)
    server.tokens(new_prompt(40))
    assert [worker.role for worker in server.workers()] == ["prefill", "decode"]
    assert server.status("decode").handoffs.completed == 1

    family = family_of(server)
    with server.stream(greedy(prompt, 1500)) as response:
        server.signal(signal.SIGTERM)
        assert len(tokens_of(chunks_of(response))) == 1500
    assert server.exit_code() == 0
    assert not any(map(is_running, family))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda one: one.name)
def test_serve_leaves_nothing_behind_even_a_stopped_worker(servers, tiny_model, number):
    server = serve(servers, tiny_model, "--colocated")
    worker = server.status("both")
    os.kill(worker.pid, signal.SIGSTOP)
    family = family_of(server)
    assert worker.pid in family
    server.signal(number)
    assert server.exit_code() == (0 if number == signal.SIGINT else -number)
    eventually(lambda: not any(map(is_running, family)))


def test_serve_stops_cleanly_while_its_workers_load(servers, tiny_model):
    server = serve(servers, tiny_model)
    family = eventually(lambda: len(family_of(server)) >= 2 and family_of(server))
    server.signal(signal.SIGTERM)
    assert server.exit_code() == 0
    assert not any(map(is_running, family))


def test_a_worker_says_nothing_after_it_has_drained(servers):
    worker = servers.worker("decode", fork=False).wait_ready()
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0
    assert worker.output.splitlines()[-1].endswith("draining")


def assert_one_line(server, *words):
    assert server.exit_code() == 1
    (line,) = server.output.splitlines()
    assert line.startswith("error: ")
    assert all(word in line for word in words), line


def test_serve_says_once_what_both_its_workers_refuse(servers, tmp_path):
    assert_one_line(serve(servers, tmp_path / "absent"), "absent")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cache-tokens=3"], ["page"]),
        (["--device=cuda:63"], ["cuda:63", "--device cpu"]),
        (["--device=tpu"], ["tpu"]),
        (["--max-model-len=9999"], ["9999", "2048"]),
        (["--key-file=/nonexistent/key"], ["/nonexistent/key"]),
    ],
    ids=lambda value: value[0],
)
def test_a_bad_setting_is_one_line(servers, flags, words):
    assert_one_line(servers.worker("both", *flags), *words)


def test_a_cache_of_too_few_bytes_is_one_line(servers, tiny_model):
    server = servers.run("worker", tiny_model, "--port=0", "--device=cpu", "--cache-size=1KiB")
    assert_one_line(server, "1,024 bytes", "one page")


def test_an_unsupported_model_is_one_line(servers, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert_one_line(servers.worker("both", model=tmp_path), "t5")


@pytest.mark.parametrize("command", ["serve", "worker", "router"])
def test_a_busy_port_is_named(servers, tiny_model, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        subject = f"--decode=http://127.0.0.1:{port}" if command == "router" else tiny_model
        assert_one_line(servers.run(command, subject, "--port", port), str(port), "in use")


def test_help_and_the_router_import_no_torch():
    script = (
        "import sys, kvferry.cli, kvferry.serve.launch, kvferry.serve.router.app\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
