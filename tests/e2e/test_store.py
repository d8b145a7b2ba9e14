"""`kvferry serve` with a store, stopped and started again."""

import fcntl
import re
import signal
import time

from tests.e2e.servers import greedy, is_running
from tests.tiny_models import reference_tokens


def test_a_conversation_survives_sigterm_while_its_writes_are_held_up(
    servers, tiny_model, tmp_path, new_prompt
):
    flags = "--port=0", "--device=cpu", "--cache-tokens=2048", "--store", tmp_path / "store"
    server, prompt = servers.run("serve", tiny_model, *flags), new_prompt(300)
    server.wait_ready()
    with next(tmp_path.rglob("kvferry-v1/usage")).open() as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)  # no writer gets past this
        turn = prompt + server.tokens(prompt) + [1, 2]
        server.signal(signal.SIGTERM)
        time.sleep(1)
        assert is_running(server.pid)
    assert server.exit_code() == 0

    server = servers.run("serve", tiny_model, *flags)
    reply = server.post(greedy(turn)).json()
    assert reply["choices"][0]["token_ids"] == reference_tokens(tiny_model, turn, 8)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 307
    assert server.status("prefill").prompt_tokens["store"] == 307
    metrics = server.get("/metrics").text
    assert re.search(r'kvferry_store_hit_tokens_total{role="prefill".*} 307', metrics)
