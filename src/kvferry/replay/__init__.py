"""`kvferry replay`: how much cache a request trace needs, for one worker or a fleet.

Start with `sweep.py`, which plays a trace once for each cache size.

- Reading: `records` parses a file, `formats` turns its records into the requests of `request`, and
  `trace` keeps those for replaying. `sample` makes up a trace.
- Playing: `fleet` routes each request to a worker with a real cache manager. `store` models the
  shared store.
- Sizing in bytes: `models` finds a model's layer groups, with `observed` for models that the
  server does not run.
- `report` prints or plots the outcome.
"""
