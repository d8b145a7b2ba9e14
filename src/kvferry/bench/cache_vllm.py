"""vLLM's side of `kvferry bench cache`: a script for an interpreter that has vLLM.

It imports nothing of kvferry. It answers each line of standard input, a `Workload`, with one line.
"""

import base64
import gc
import json
import os
import sys
import time
from typing import Any


def measure(workload: dict[str, Any]) -> tuple[float, int]:
    """Return seconds and hit tokens. The hash is vLLM's default; making a `Request` is untimed."""
    import torch
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.request import Request

    size = workload["tokens_per_page"]
    spec = FullAttentionSpec(block_size=size, num_kv_heads=1, head_size=1, dtype=torch.bfloat16)
    # vLLM reserves block 0 as a placeholder.
    config = KVCacheConfig(workload["num_pages"] + 1, [], [KVCacheGroupSpec(["layer"], spec)])
    longest = size * workload["num_pages"]
    manager = KVCacheManager(config, longest, scheduler_block_size=size, hash_block_size=size)
    init_none_hash(sha256)
    hasher, params = get_request_block_hasher(size, sha256), SamplingParams(max_tokens=1)
    gc.collect()
    gc.freeze()  # vLLM's engine does this once it has started.
    for prompts in (workload["warm_up"], workload["timed"]):
        seconds, hit_tokens = 0.0, 0
        for index, packed in enumerate(prompts):
            prompt = memoryview(base64.b64decode(packed)).cast("I").tolist()
            request = Request(str(index), prompt, params, None)
            start = time.perf_counter()
            request.block_hashes.extend(hasher(request))
            blocks, hit, *_ = manager.get_computed_blocks(request)
            if manager.allocate_slots(request, len(prompt) - hit, hit, blocks) is None:
                raise RuntimeError("a prompt did not fit")
            request.num_computed_tokens = len(prompt)
            manager.free(request)
            request.block_hashes.clear()
            seconds += time.perf_counter() - start
            hit_tokens += hit
    gc.unfreeze()
    return seconds, hit_tokens


if __name__ == "__main__":
    # vLLM logs to standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(measure(json.loads(line))), file=answers, flush=True)
