"""Runs inside vLLM's ranks, as their `--worker-extension-cls`."""

from vllm.distributed.kv_transfer import get_kv_transfer_group


class Damage:
    def zero_cache(self):
        views = get_kv_transfer_group()._worker._blocks.memory.owners
        for view in views:
            view.zero_()
        return views[-1][0].float().sum().item()  # which waits for the device
