"""Adapters to other systems. Each needs its system installed only when it is used.

- `vllm` is the KV connector, which runs kvferry's hand-off and store inside vLLM servers.
- `ray_launcher` places the workers of `kvferry serve --ray` on a Ray cluster.
"""
