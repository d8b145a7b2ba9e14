"""Real vLLM servers, on a GPU if there is one, and a proxy's two calls to them."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
import pytest
import torch

from kvferry.bench.serve_systems import free_port
from kvferry.bench.vllm_systems import CONNECTORS, Vllm, read_metric

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_TIMEOUT_S = 900
ON_GPU = torch.cuda.is_available()

needs_vllm = [
    pytest.mark.skipif(
        importlib.util.find_spec("vllm") is None
        or [name for _, name in socket.if_nameindex()] != ["lo"],
        reason="needs vLLM and a loopback-only network: run make test-vllm",
    ),
    pytest.mark.timeout(2 * START_TIMEOUT_S),
]


on_the_cpu = pytest.mark.skipif(ON_GPU, reason="it is written for vLLM's CPU build")


def download():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for part in (AutoTokenizer, AutoModelForCausalLM):
        part.from_pretrained(MODEL)


class Server:
    """A process that starts in the background. Its log is in a temporary folder of pytest's."""

    def __init__(self, log, port, arguments, env=()):
        self._log, self.url = log, f"http://127.0.0.1:{port}"
        with log.open("wb") as stream:
            self._process = psutil.Popen(
                arguments, env=os.environ | dict(env), stdout=stream, stderr=subprocess.STDOUT
            )

    @classmethod
    def vllm(
        cls,
        log,
        model,
        *flags,
        core=0,
        num_ranks=1,
        role=None,
        policy="fail",
        dtype="float32",
        **settings,
    ):
        port, cores = free_port(), sorted(os.sched_getaffinity(0))
        command = Vllm(sys.executable, model, dtype).command(port, cores)  # eager, on any device
        own_cores = (cores[(core + rank) % len(cores)] for rank in range(num_ranks))
        env = {**command.env, "VLLM_CPU_OMP_THREADS_BIND": "|".join(map(str, own_cores))}
        env |= {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        if ON_GPU and "--enable-lora" in flags:
            # By default LoRA's kernel sums in any order, so even one server's tokens can vary.
            env["VLLM_BATCH_INVARIANT"] = "1"
        flags = ("--served-model-name", "model", *flags)
        flags += ("--max-model-len", "2048", "--max-num-seqs", "8")
        flags += ("--worker-extension-cls", "tests.integrations.vllm.damage.Damage")
        if role is not None:
            transfer = CONNECTORS["kvferry"] | {
                "kv_role": role,
                "kv_load_failure_policy": policy,
                "kv_connector_extra_config": settings,
            }
            flags += ("--kv-transfer-config", json.dumps(transfer))
        arguments = [*command.arguments, *flags]
        if "-pp" in flags:
            # On the CPU, vLLM makes a pipeline's buffers only in the warm-up that eager mode skips.
            arguments.remove("--enforce-eager")
            arguments += ["--compilation-config", '{"mode": 2, "backend": "eager"}']  # trace only
        return cls(log, port, arguments, env)

    @classmethod
    def router(cls, log, prefill, decode):
        port, workers = free_port(), ("--prefill", prefill.url, "--decode", decode.url)
        command = (sys.executable, "-m", "kvferry", "router", "--port", str(port))
        return cls(log, port, (*command, *workers))

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def ready(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health").is_success:
                    return self
            time.sleep(0.5)
        raise AssertionError(f"the server did not start:\n{self.log[-6000:]}")

    def exit_code(self):
        return self._process.wait(START_TIMEOUT_S)

    def post(self, prompt, params=None, timeout=120, headers=None, **fields):
        body = {"model": "model", "prompt": prompt, "max_tokens": 8, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "kv_transfer_params": params}
        return httpx.post(
            f"{self.url}/v1/completions", json=body | fields, timeout=timeout, headers=headers
        )

    def tokens(self, prompt, params=None, **fields):
        reply = self.post(prompt, params, **fields)
        assert reply.is_success, reply.text
        return reply.json()["choices"][0]["token_ids"]

    def prefill(self, prompt, **fields):
        reply = self.post(prompt, {"do_remote_decode": True}, max_tokens=1, **fields)
        return reply.raise_for_status().json()["kv_transfer_params"]

    def damage_cache(self):
        httpx.post(f"{self.url}/collective_rpc", json={"method": "zero_cache"}).raise_for_status()

    def metric(self, name, **labels):
        return read_metric(httpx.get(f"{self.url}/metrics").text, f"vllm:{name}", **labels)

    def num_received(self):
        return self.metric("kvferry_handoff_tokens_total", direction="received")

    def num_failures(self, cause):
        return self.metric("kvferry_handoff_failures_total", cause=cause)

    def holds_blocks(self):
        return self.metric("kv_cache_usage_perc") > 0

    def signal(self, number):
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self):
        self._process.terminate()
        self.exit_code()

    def kill(self):
        self.signal(9)
        self._process.wait()

    def _family(self):
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
