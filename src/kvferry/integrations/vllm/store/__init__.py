"""The connector's use of the store. These objects exist only if the `store` setting is given.

In the scheduler connector:

- `lookups` asks the store how much of each waiting request's prompt it has.
- `saves` decides when a request's KV is saved, and holds its blocks meanwhile.
- `prompts` turns a request into the `Prompt` that names its KV, and `adapters` hashes the files of
  a LoRA adapter for that name.

In the worker connector, `worker` runs the loads and saves that the scheduler connector commands.
Start with `lookups` for the read path, or `saves` for the write path.
"""
