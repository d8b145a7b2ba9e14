"""The benchmarks behind `kvferry bench`. Each times kvferry beside a hardware limit or a peer.

Start with the shared parts: `turns` runs the systems in turn and takes medians, and `report` prints
and plots the result. A benchmark that needs a second process gets it from `partner`. One that needs
whole servers starts them with `serve_systems` or `vllm_systems`, and loads them with `serve_load`.

Each subcommand has a module of its own name; `transfer` is a short one to read first.
"""
