"""One OpenAI endpoint in front of prefill and decode workers. Nothing here imports torch."""
