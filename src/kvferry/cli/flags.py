"""What `--help` says of each setting."""

HELP = {
    # The model
    "model": "A name on the Hugging Face hub, or a folder.",
    "served_model_name": "The model's name in the API. [default: MODEL]",
    "device": "auto, cpu, cuda or cuda:N.",
    "dtype": "The dtype to run the model in. auto takes the checkpoint's.",
    "load_format": "dummy makes seeded random weights from config.json; prompts are token ids.",
    "threads": "CPU threads for each worker's model. [default: its share of the cores]",
    # The cache
    "tokens_per_page": "Tokens in a page of the KV cache.",
    "cache_size": "Each worker's KV cache, like 2GiB. [default: its share of the GPU, or 1GiB]",
    "cache_tokens": "Each worker's KV cache, in tokens instead of bytes.",
    "max_cache_size": "The most that POST /cache/resize can grow the cache to.",
    "host_cache_size": "Host memory for pages that the device evicts.",
    "disk_cache_size": "Disk space for pages that host memory evicts.",
    "disk_cache_dir": "The folder for the disk tier. [default: the temporary folder]",
    "eviction": "The eviction policy.",
    "reuse": "How much of a cached prefix a later prompt may reuse.",
    "sink_tokens": "First tokens that sliding windows keep in view. Changes the model's output.",
    "store": "A directory or s3://BUCKET/PREFIX where workers keep KV, verified, across restarts.",
    "store_size": "The most that a store's directory may hold, for all workers. [default: 100GiB]",
    "store_timeout_s": "A prompt is computed if the store keeps it waiting for this long.",
    "kv_events": "A ZeroMQ address for cache events. Worker i of several adds i to its port.",
    "kv_events_topic": "The events' topic. By default kv@HOST:PORT@MODEL, as llm-d expects.",
    # Scheduling
    "max_batch_size": "Sequences that a worker runs at once. [default: 256 on a GPU, else 64]",
    "max_batch_tokens": "Tokens in a step or a prefill chunk. [default: 8192 on a GPU, else 2048]",
    "max_model_len": "The longest prompt plus answer, in tokens. [default: the model's]",
    "max_decode_gap_s": (
        "When `serve` puts both roles on one GPU, decode steps are spaced up to this far apart "
        "during a burst of prompts. 0 never spaces them."
    ),
    "max_queue": "Prompts that may wait. More get a 429.",
    # Hand-offs
    "transport": "How KV moves. auto takes the fastest that works.",
    "on_handoff_failure": (
        "When a hand-off fails or no prefill worker is ready, have decode compute the prompt "
        "itself, or answer with an error."
    ),
    "key_file": "The secret that workers and the router share. [default: a per-user file]",
    "lease_s": "Seconds for which prefill keeps a prompt's KV without word from decode.",
    "handoff_timeout_s": "Seconds without progress after which a hand-off fails.",
    "checksum": "Verify the KV that arrives.",
    "advertised_host": "The address at which peers reach this worker, if not --host.",
    "handoff_port": "The port for hand-off control messages. 0 picks a free one.",
    "data_port": "The port for KV bytes. With 0 they share the hand-off port.",
    # Routing
    "policy": "How the router chooses among workers.",
    "handoff_order": (
        "When decode is called: once prefill has ended (context-first), once it has begun "
        "(generation-first), or, with auto, at the same time as an idle prefill worker."
    ),
    "local_prefill_tokens": (
        "Skip prefill workers if decode seems to lack fewer tokens than this; 0 never does. By "
        "default, a prompt that adds only a little to what a decode worker holds skips them."
    ),
    "worker_timeout_s": "Seconds of silence after which a worker's requests move or fail.",
    "restart_wait_s": "Seconds that requests wait for a worker when none is left.",
    # Serving
    "host": "The address to listen on.",
    "port": "The port to listen on. 0 picks a free one.",
    "api_key": "Require this bearer token on /v1.",
    "drain_timeout_s": "Seconds that running requests get after SIGTERM.",
    "role": "The phase that this worker runs.",
    "colocated": "Run both phases in each worker, with no hand-off.",
    "ray": "Have the Ray cluster at this address place the workers.",
    # kvferry generate
    "prompt": "A prompt. Repeat for several.",
    "max_tokens": "The most tokens in each answer.",
    "temperature": "0 is greedy.",
    "chat": "Apply the model's chat template, if it has one.",
    "json": "Print one JSON object and nothing else.",
}
