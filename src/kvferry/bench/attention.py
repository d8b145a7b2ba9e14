"""For `bench step`: record a step's attention calls, and time them without the other layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvferry.bench.turns import time_calls
from kvferry.engine.model import Model
from kvferry.engine.model.batch import PackedBatch
from kvferry.engine.model.hooks import ATTENTION_NAME, using
from kvferry.engine.model.loading import running_on
from kvferry.engine.model.paged import PagedContext, Places
from kvferry.engine.step import Step
from kvferry.memory import KVMemory, record_event


def attention_seconds(model: Model, memory: KVMemory, step: Step, repeats: int) -> float:
    """The time covers all layers, the writing of the new KV, and MLA's two extra products."""
    packed = PackedBatch.of(step, memory.layouts[0].tokens_per_page)
    batch = packed.view(packed.buffer.to(str(model.device)))
    places, attend = Places(model.facts.structure, memory), AttentionInterface()[ATTENTION_NAME]
    calls: list[Callable[[], object]] = []

    def record(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(call := partial(attend, *args, **kwargs))
        output: Tensor = call()
        return output

    def run() -> None:
        with using(PagedContext(places, batch)):
            for call in calls:
                call()

    with running_on(model.device):
        AttentionInterface.register(ATTENTION_NAME, record)
        try:
            context = PagedContext(places, batch)
            model.forward(batch.token_ids, batch.positions, batch.wanted, context)
        finally:
            AttentionInterface.register(ATTENTION_NAME, attend)
        launch = _as_graph(run) if model.device.is_cuda else run

        def run_and_wait() -> None:
            launch()
            record_event(model.device).synchronize()

        return time_calls("attention", {"kvferry": run_and_wait}, repeats)[0].seconds


def _as_graph(run: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay
