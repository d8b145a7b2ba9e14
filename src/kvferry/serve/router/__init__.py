"""The router: one OpenAI-compatible server in front of prefill and decode workers.

A request takes these steps. Start reading at `Relay.answer`, which runs steps 2 to 7 in order.

1. Read. `app.py` receives the request, and `jobs.py` splits it into one `Job` per prompt.
   `formats.py` describes how the APIs differ.
2. Tokenize. `tokenizing.py` asks a worker for the prompt's tokens.
3. Admit. `admission.py` queues the job until a decode worker has room for it.
4. Plan. `planning.py` chooses the job's workers, its `Route`, with the cost function of
   `policy.py`. A request about a stored response goes where `stored_responses.py` finds it.
5. Borrow. If another worker has more of the prompt cached, `loans.py` gets a ticket for that KV.
6. Call. `dispatch.py` calls the prefill and the decode worker. `kv_source.py` lets it call both
   at once.
7. Relay. `relay.py` passes the reply on, and goes back to step 3 if a worker fails before the
   first token. `prompt_lists.py` joins the replies of a request that has several prompts.

The steps rely on state that is kept up to date in the background:

- `fleet.py` lists the workers, checks their health, and pairs decode with prefill workers.
- `worker.py` is the router's view of one worker, which it calls through `http_client.py`.
- `prefixes/` tracks what each worker has cached.

A *foreign* worker is a server other than kvferry's own, in practice vLLM. KV never passes through
the router, and nothing in this package imports torch.
"""
