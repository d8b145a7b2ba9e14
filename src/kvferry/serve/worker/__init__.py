"""A worker: one model behind the OpenAI API, in the role of prefill, decode or both."""

from kvferry.serve.worker.process import run_worker

__all__ = ["run_worker"]
