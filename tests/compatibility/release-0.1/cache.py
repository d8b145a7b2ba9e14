import torch

from kvferry.cache import CacheConfig, KVCacheManager, Sequence, SequenceState
from kvferry.memory import LayerGroup

shape = {"num_heads": 2, "head_dim": 64, "dtype": "float32"}
groups = [LayerGroup(layers=(0,), **shape), LayerGroup(layers=(1, 2), window=32, **shape)]
config = CacheConfig(size_bytes=4 << 20, host_size_bytes=8 << 20, tokens_per_page=16)


def forward(cache, table, start, end):
    """Stands for a model. A page is [layer][K|V][head][token][dim]."""
    pool = cache.pools[0]
    pages = pool.tensor().view(torch.float32).view(-1, 1, 2, 2, 16, 64)
    tokens = torch.arange(start, end)
    pages[torch.from_numpy(table)[tokens // 16], :, :, :, tokens % 16] = 1.0
    return 7  # the sampled token


with KVCacheManager(groups, config, "cpu") as cache:
    for question in ([1, 2, 3], [4, 5]):
        sequence = Sequence([*range(100, 170), *question], salt="tenant-a")
        assert cache.prepare_context(sequence)  # False: no room now, and nothing is held
        while sequence.state is SequenceState.LOADING:
            cache.poll(timeout_s=1)
        print(sequence.num_cached, "tokens were cached")  # 0, then 70
        for _ in range(20):
            start, end = sequence.num_committed, len(sequence)
            assert cache.resize_context(sequence, end)  # False: suspend or free another
            full, windowed = cache.page_tables([sequence])
            token = forward(cache, full[0], start, end)
            cache.commit(sequence, end)
            sequence.extend([token])
            cache.poll()
        cache.free_resources(sequence)
    cache.resize(2 << 20)
    print(cache.stats().pages)
