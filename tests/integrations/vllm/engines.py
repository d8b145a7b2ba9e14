"""Plays vLLM's part around the scheduler and worker connectors, with real tensors and I/O."""

import pickle
from collections import Counter
from types import SimpleNamespace

import torch

from kvferry.bench.connector_blocks import plain_spec, view_layers
from kvferry.handoff import Prompt, issue_ticket
from kvferry.integrations.vllm.blocks import Blocks
from kvferry.integrations.vllm.scheduler import SchedulerConnector
from kvferry.integrations.vllm.settings import Settings
from kvferry.integrations.vllm.sharding import Sharding
from kvferry.integrations.vllm.store.adapters import Adapters
from kvferry.integrations.vllm.store.lookups import Lookups
from kvferry.integrations.vllm.store.prompts import Prompts
from kvferry.integrations.vllm.store.saves import Saves
from kvferry.integrations.vllm.store.worker import StoreLayout
from kvferry.integrations.vllm.tables import BlockTable
from kvferry.integrations.vllm.worker import WorkerConnector
from kvferry.transport import load_key
from tests.remote import eventually

NUM_BLOCKS = 12
NUM_LAYERS = 4
UNWRITTEN = -7


def request(request_id, num_tokens, params=None, first_token=0, **fields):
    defaults = {
        "request_id": request_id,
        "prompt_token_ids": list(range(first_token, first_token + num_tokens)),
        "all_token_ids": list(range(first_token, first_token + num_tokens)),
        "num_tokens": num_tokens,
        "num_prompt_tokens": num_tokens,
        "num_in_flight_tokens": 0,
        "num_nans_in_logits": 0,
        "resumable": False,
        "kv_transfer_params": params,
        "num_computed_tokens": num_tokens,
        "status": SimpleNamespace(name="FINISHED_LENGTH_CAPPED"),
        "abort_immediately": False,
        "prompt_embeds": None,
        "mm_features": [],
        "cache_salt": None,
        "lora_request": None,
        "sampling_params": SimpleNamespace(skip_reading_prefix_cache=False, prompt_logprobs=None),
    }
    return SimpleNamespace(**defaults | fields)


class Rank:
    def __init__(self, cache, rank, tp_size, pp_size):
        pp_rank, tp_rank = divmod(rank, tp_size)
        self._cache, self._first_layer = cache, pp_rank * NUM_LAYERS // pp_size
        # As vLLM's QKV projection shards its weights: too few heads are each repeated.
        copies, num_heads = max(1, tp_size // cache.heads), max(1, cache.heads // tp_size)
        self._heads = torch.arange(num_heads) + tp_rank // copies * num_heads
        num_pages = NUM_BLOCKS * cache.block_size // cache.kernel_block_size
        shape = NUM_LAYERS // pp_size, num_pages, num_heads, cache.kernel_block_size, cache.content
        buffer = torch.empty(shape, dtype=cache.dtype, device=str(cache.device)).flatten()
        buffer.view(torch.int32).fill_(UNWRITTEN)
        self._words = buffer.view(torch.int32)
        self._layers = view_layers(buffer, cache.layout, shape, self._first_layer)
        specs = dict.fromkeys(self._layers, plain_spec(**cache.spec))
        self.tables = [BlockTable(cache.lifetime, cache.block_size, cache.window, specs)]
        sharding = Sharding(
            tp_rank=tp_rank,
            tp_size=tp_size,
            total_heads=cache.heads if cache.knows_heads else None,
            packings=dict.fromkeys(specs if cache.packing else (), cache.packing),
        )
        self.blocks = Blocks(self.tables, self._layers, sharding)

    def count(self, word):
        return self._words.eq(word).sum().item()

    def write(self, blocks, tokens):
        for view, where, values in self._places(blocks, tokens):
            view[where] = values
        assert self._words.ne(UNWRITTEN).any().item()  # which also waits for the device

    def holds_only(self, blocks, tokens, num_zeros=0):
        places = list(self._places(blocks, tokens))
        is_right = all(torch.equal(view[where], values) for view, where, values in places)
        num_words = sum(values.numel() for _, _, values in places)
        return is_right and self._words.ne(UNWRITTEN).sum().item() == num_words + num_zeros

    def _places(self, blocks, tokens):
        size, tokens = self._cache.block_size, torch.tensor(tokens, dtype=torch.int64)
        slots = torch.tensor(blocks)[tokens // size] * size + tokens % size
        where = slots // self._cache.kernel_block_size, slots % self._cache.kernel_block_size
        for layer, tensor in enumerate(self._layers.values(), self._first_layer):
            view = tensor.view(torch.int32).transpose(1, 2)
            rows = (tokens[:, None] * NUM_LAYERS + layer) * 16 + self._heads
            values = rows[:, :, None] * 1024 + torch.arange(view.shape[3])
            yield view, where, values.to(view.device, torch.int32)


class Engine:
    """It checks what vLLM asserts: that each rank reports a request once, and only if awaited."""

    def __init__(self, tp_size=1, pp_size=1, settings=None, sends=True, loads=True, **shape):
        cache = SimpleNamespace(
            **{"layout": "LBHNC", "block_size": 16, "heads": 2, "content": 16, "device": "cpu"}
            | {"dtype": torch.bfloat16, "packing": None, "model_id": "model"}
            | {"lifetime": "full", "window": None, "spec": {}, "knows_heads": True, "options": {}}
            | {"kernel_block_size": shape.get("block_size", 16)}
            | shape
        )
        settings = Settings.read(settings or {})
        self.ranks = [Rank(cache, n, tp_size, pp_size) for n in range(tp_size * pp_size)]
        layouts = [rank.blocks.memory.layouts for rank in self.ranks]
        for n, rank in enumerate(self.ranks):
            layout = StoreLayout(cache.model_id, layouts, n) if settings.store else None
            rank.connector = WorkerConnector(
                rank.blocks,
                cache.model_id,
                settings,
                rank=n,
                num_ranks=len(layouts),
                store_layout=layout,
            )
        self.now_s, self.lookups, saves = 0.0, None, None
        if settings.store:
            prompts = Prompts(Adapters(30), cache.options.get("draft_lookahead", 0))
            self.lookups = Lookups(settings, self.ranks[0].connector.store.schema, prompts)
            saves = Saves(self.ranks[0].tables, prompts, self, len(layouts), lambda: self.now_s)
        options = cache.options | {"lookups": self.lookups, "saves": saves}
        key, endpoints = (
            load_key(settings.key_file),
            [rank.connector.endpoint for rank in self.ranks],
        )
        self.source = issue_ticket(key, cache.model_id, Prompt(()), endpoints)
        self.scheduler = SchedulerConnector(
            key, self.source, self.ranks[0].tables, self, sends=sends, loads=loads, **options
        )
        self.uncached, self.restarts = [], []
        self.held_by_saves = Counter()
        self.held = Counter()
        """For each request whose blocks vLLM would be keeping, the ranks yet to report."""
        self.failed, self.causes, self.receipts = set(), [], []

    def truncate_prompt(self, cut, length):
        del cut.prompt_token_ids[length:]
        cut.num_computed_tokens = length

    def cache_blocks_except(self, _, blocks):
        self.uncached += sorted(blocks)

    def restart_request(self, restarted, num_valid):
        self.restarts.append((restarted.request_id, num_valid))

    def blocks_of(self, running):
        return running.blocks

    def hold(self, blocks):
        self.held_by_saves.update(blocks)
        return lambda: self.held_by_saves.subtract(blocks)

    def prefill(self, request_id, num_tokens, blocks=(9, 2, 7, 4, 11), **fields):
        for rank in self.ranks:
            rank.write(blocks, range(num_tokens))
        finished = request(request_id, num_tokens, {"do_remote_decode": True}, **fields)
        self.scheduler.on_new_request(finished)
        if params := self.scheduler.request_finished(finished, [list(blocks)]):
            self.held[request_id] = len(self.ranks)
        self.step()
        return params

    def admit(self, arrived, blocks=(5, 10, 1, 8, 3), num_cached=0):
        num_external = self.scheduler.count_external_tokens(arrived, num_cached)
        self.scheduler.update_state_after_alloc(arrived, [list(blocks)], num_external)
        if num_external:
            self.held[arrived.request_id] = len(self.ranks)
        return num_external

    def step(self, **num_scheduled):
        commands = pickle.dumps(self.scheduler.take_commands(num_scheduled))
        for rank in self.ranks:
            rank.connector.run(pickle.loads(commands))
            finished, outcomes = rank.connector.take_finished(), rank.connector.take_outcomes()
            assert finished.failed <= finished.loaded
            assert finished.sent | finished.loaded <= set(self.held)
            self.held -= Counter([*finished.sent, *finished.loaded])
            if report := rank.connector.store and rank.connector.store.take_report():
                self.scheduler.on_store_report(report)
            self.scheduler.on_loads_finished(finished.loaded - set(self.held), finished.failed)
            self.failed |= finished.failed
            self.causes += [failure.cause for failure in outcomes.failed.values()]
            self.receipts += [*outcomes.sent.values(), *outcomes.received.values()]
        return self

    def holds_only(self, tokens, blocks=(5, 10, 1, 8, 3)):
        return all(rank.holds_only(blocks, tokens) for rank in self.ranks)

    def close(self):
        if self.lookups:
            self.lookups.close()
        for rank in self.ranks:
            rank.connector.close()


def settle(*engines):
    eventually(lambda: not sum(bool(each.step().held or +each.held_by_saves) for each in engines))


def hand_off(prefill, decode, num_tokens, num_cached=0):
    arrived = request("d", num_tokens, prefill.prefill("p", num_tokens))
    decode.scheduler.on_new_request(arrived)
    num_external = decode.admit(arrived, num_cached=num_cached)
    settle(prefill, decode)
    return num_external
