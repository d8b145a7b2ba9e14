"""Builds a worker's model, cache, transceiver and engine from its settings.

torch is imported inside the functions, so that `/status` can answer before that slow import ends.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvferry.cache import CacheConfig, EventPublisher, KVCacheManager
from kvferry.cache.journal import Journal
from kvferry.engine import Engine, SchedulerConfig
from kvferry.engine.pacing import Pacer
from kvferry.errors import KVFerryError
from kvferry.handoff import Transceiver
from kvferry.memory import Device, KVMemory, LayerGroup
from kvferry.memory.allocate import pick_device
from kvferry.memory.host import free_host_bytes
from kvferry.serve.config import WorkerConfig
from kvferry.serve.sharing import Sharing
from kvferry.serve.worker.answer_format import AnswerFormats
from kvferry.serve.worker.constraints import ConstraintBuilder
from kvferry.serve.worker.tokenizer import Tokenizer
from kvferry.store import KVStore
from kvferry.store.location import open_medium
from kvferry.transport import Address

if TYPE_CHECKING:
    from kvferry.engine.model import ModelFacts

logger = logging.getLogger(__name__)

LOADING_WEIGHTS = "loading weights"

_GIB = 2**30
_CPU_CACHE_BYTES = _GIB
# This covers what is not estimated: the CUDA context, graphs, staging buffers and fragmentation.
_GPU_MARGIN_BYTES = 2 * _GIB


@dataclass(frozen=True)
class Parts:
    """Everything that a worker has only once it has loaded."""

    engine: Engine
    transceiver: Transceiver
    tokenizer: Tokenizer
    answer_formats: AnswerFormats
    constraints: ConstraintBuilder
    eos_tokens: frozenset[int]
    device: Device
    groups: tuple[LayerGroup, ...]
    journal: Journal
    max_model_len: int


def available_bytes(device: Device) -> int:
    if not device.is_cuda:
        return free_host_bytes()
    import torch

    return torch.cuda.mem_get_info(device.index)[0]


def running_bytes(config: WorkerConfig, facts: ModelFacts) -> int:
    """The GPU memory that a worker needs in addition to the weights and its cache."""
    activations = facts.activation_bytes(config.step_tokens(on_gpu=True), config.batch_size(True))
    return activations + _GPU_MARGIN_BYTES


@contextmanager
def load(
    config: WorkerConfig,
    host: str,
    key: bytes,
    report: Callable[[str], None],
    sharing: Sharing | None = None,
    url: str = "",
) -> Iterator[Parts]:
    """Load a worker's parts, and close them on exit.

    The transceiver listens on `host`. `report` is called with the name of each stage as it begins.
    Without `sharing`, the worker loads a copy of the weights for itself. `url` names the worker in
    the events that it publishes.
    """
    report("importing torch")
    import torch

    from kvferry.engine.model import ModelRunner, inspect_model, load_model

    device = pick_device(config.device)
    if device.is_cuda:
        torch.cuda.set_device(device.index)
    if config.threads:
        torch.set_num_threads(config.threads)
    report("reading the model's config")
    facts = inspect_model(config.model, device, config.dtype)
    limits = scheduler_limits(config, facts, device)

    if config.store is not None:  # Refuse a bad location now, and not after a long load.
        open_medium(config.store, config.store_size, config.store_timeout_s).close()

    with ExitStack() as stack:
        report("allocating the cache")  # It precedes the weights, so that a bad size fails quickly.
        journal, events = Journal(), _publisher(config, facts, url)
        if events:
            stack.enter_context(events)
        cache = stack.enter_context(_cache(config, facts, device, events, journal))
        report("loading the tokenizer")
        tokenizer = Tokenizer(facts.name, limits.max_model_len)
        eos = {*facts.eos_token_ids, *tokenizer.eos_tokens}
        eos_tokens = frozenset(token for token in eos if token < facts.vocab_size)
        constraints = ConstraintBuilder(tokenizer, facts.vocab_size, eos_tokens)
        report(LOADING_WEIGHTS)
        model = load_model(facts, device, config.load_format, sharing.weights if sharing else None)
        if model.features_are_logits:  # Scoring a whole step's tokens would then take gigabytes.
            limits = replace(limits, max_scored_tokens=limits.max_batch_size)
        report("warming up")
        runner = ModelRunner(
            model,
            cache.memory,
            max_batch_size=limits.max_batch_size,
            max_model_len=limits.max_model_len,
            max_step_tokens=limits.max_batch_tokens,
        )
        report("starting the transceiver")
        wake = threading.Event()
        transceiver = stack.enter_context(
            _transceiver(config, cache.memory, model.model_id, host, key, wake.set)
        )
        if store := _store(config, cache.memory, model.model_id, wake.set):
            stack.enter_context(store)
        pacer = Pacer(sharing.seat if sharing else None, config.max_decode_gap_s)
        yield Parts(
            engine=Engine(limits, cache, runner.launch, transceiver, wake, pacer, store),
            transceiver=transceiver,
            tokenizer=tokenizer,
            answer_formats=AnswerFormats(tokenizer),
            constraints=constraints,
            eos_tokens=eos_tokens,
            device=device,
            groups=cache.groups,
            journal=journal,
            max_model_len=limits.max_model_len,
        )


def _transceiver(
    config: WorkerConfig,
    memory: KVMemory,
    model_id: str,
    host: str,
    key: bytes,
    on_progress: Callable[[], None],
) -> Transceiver:
    address = Address(
        host=host,
        port=config.handoff_port,
        advertised_host=config.advertised_host,
        data_port=config.data_port,
    )
    return Transceiver(
        memory,
        model_id,
        transport=config.transport,
        address=address,
        key=key,
        lease_s=config.lease_s,
        timeout_s=config.handoff_timeout_s,
        checksum=config.checksum,
        on_progress=on_progress,
    )


def _store(
    config: WorkerConfig, memory: KVMemory, model_id: str, on_progress: Callable[[], None]
) -> KVStore | None:
    if config.store is None:
        return None
    return KVStore(
        config.store,
        memory,
        model_id,
        size_bytes=config.store_size,
        timeout_s=config.store_timeout_s,
        on_progress=on_progress,
    )


def scheduler_limits(config: WorkerConfig, facts: ModelFacts, device: Device) -> SchedulerConfig:
    if config.max_model_len and config.max_model_len > facts.max_length:
        raise KVFerryError(
            f"--max-model-len {config.max_model_len} is more than the {facts.max_length} tokens "
            f"that {config.model} supports"
        )
    return SchedulerConfig(
        vocab_size=facts.vocab_size,
        max_model_len=config.max_model_len or facts.max_length,
        max_batch_size=config.batch_size(device.is_cuda),
        max_batch_tokens=config.step_tokens(device.is_cuda),
        max_queue=config.max_queue,
        on_handoff_failure=config.on_handoff_failure,
    )


def _publisher(config: WorkerConfig, facts: ModelFacts, url: str) -> EventPublisher | None:
    if not config.kv_events:
        return None
    # llm-d subscribes to "kv@", and reads the worker's address and the model from the topic.
    topic = config.kv_events_topic or f"kv@{url.removeprefix('http://')}@{config.name}"
    return EventPublisher(config.kv_events, topic, facts.groups)


def _cache(
    config: WorkerConfig,
    facts: ModelFacts,
    device: Device,
    events: EventPublisher | None,
    journal: Journal,
) -> KVCacheManager:
    try:
        settings = CacheConfig(
            size_bytes=_cache_bytes(config, facts, device),
            num_tokens=config.cache_tokens,
            tokens_per_page=config.tokens_per_page,
            # A decode worker has twice the slots, so that KV can arrive while its batch is full.
            index_slots=config.batch_size(device.is_cuda) * (2 if config.role == "decode" else 1),
            max_size_bytes=config.max_cache_size,
            host_size_bytes=config.host_cache_size,
            disk_size_bytes=config.disk_cache_size,
            disk_dir=config.disk_cache_dir,
            eviction=config.eviction,
            reuse=config.reuse,
        )
        return KVCacheManager(
            _groups(config, facts), settings, device, on_events=events, journal=journal
        )
    except ValueError as error:
        raise KVFerryError(f"cannot build the cache: {error}") from None


def _groups(config: WorkerConfig, facts: ModelFacts) -> list[LayerGroup]:
    if config.sink_tokens and not any(group.window for group in facts.groups):
        raise KVFerryError(f"--sink-tokens needs sliding-window layers; {config.model} has none")
    return [
        replace(group, sink_tokens=config.sink_tokens) if group.window else group
        for group in facts.groups
    ]


def _cache_bytes(config: WorkerConfig, facts: ModelFacts, device: Device) -> int | None:
    if config.cache_tokens is not None or config.cache_size is not None:
        return config.cache_size
    if not device.is_cuda:
        # Host memory is faulted in at once, so take no more than a full batch could ever use.
        length = config.max_model_len or facts.max_length
        size, num_sequences = config.tokens_per_page, max(config.batch_size(False), 64)
        # In a state group, a sequence takes one page and may leave three snapshots.
        sizes = [g.page_bytes(size) * (4 if g.state else length // size + 1) for g in facts.groups]
        return min(_CPU_CACHE_BYTES, num_sequences * sum(sizes))
    free_bytes = available_bytes(device)
    spare = free_bytes - facts.weight_bytes - running_bytes(config, facts)
    if spare <= 0:
        raise KVFerryError(
            f"{config.model} needs {(free_bytes - spare) / _GIB:.1f} GiB before any cache, and "
            f"{device} has {free_bytes / _GIB:.1f} GiB free: use a smaller model or a larger GPU"
        )
    return spare
