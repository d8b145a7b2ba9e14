"""The most that one request may hold."""

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 2048
"""Prompts times `n`."""
MAX_MESSAGES = 16_384
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LOGPROBS = 20
MAX_TOKEN_LIST = 1024
"""Entries in `logit_bias`, `stop_token_ids` and `cache_priorities`."""
MAX_LABEL_CHARS = 1024
"""In `cache_salt` and a hand-off's label."""
