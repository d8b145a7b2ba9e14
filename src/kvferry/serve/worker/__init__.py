"""A worker serves one model through the OpenAI API, in the role of prefill, decode or both.

The engine runs on the main thread, and HTTP is served by an event loop on a second thread.
`process.py` starts both, and `worker.py` connects them. A completion or chat request passes
through these files, which `completions.py` calls in order:

1. `prepare.py` validates it, tokenizes its prompts and compiles its grammar.
2. `generation.py` submits the prompts to the engine and receives their tokens.
3. `output_processor.py` turns each token into text, reasoning or a tool call.
4. `replies.py` writes the JSON reply or the stream of events.
"""

from kvferry.serve.worker.process import run_worker

__all__ = ["run_worker"]
