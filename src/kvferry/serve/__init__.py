"""kvferry's server: a router in front of prefill and decode workers.

- `router/` takes clients' requests, and chooses and calls their workers.
- `worker/` is a process that runs the model behind an HTTP API.
- `api/` has the request and reply types, and the HTTP code, that both use.
- `launch/` starts a router and its workers, and restarts workers that die.

To follow a request, start with `router/__init__.py`.
"""
