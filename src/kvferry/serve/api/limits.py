"""The most that one request may hold."""

MAX_BODY_BYTES = 16 * 2**20
PROXY_BYTES = 256 * 2**10
"""What a worker allows beyond that for the `kv_transfer_params` that a router adds."""
MAX_FIELDS = 1024
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 2048
"""Prompts times `n`."""
MAX_MESSAGES = 16_384
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_LOGPROBS = 20
MAX_TOKEN_LIST = 1024
"""Entries in `logit_bias`, `stop_token_ids`, `bad_words` and `cache_priorities`."""
MAX_BAD_WORD_CHARS = 128
MAX_TOOLS = 1024
MAX_GRAMMAR_BYTES = 256 * 2**10
"""A schema, regex, choice or grammar, or the schemas of all the tools that calls are held to."""
MAX_LABEL_CHARS = 1024
"""In `cache_salt` and a hand-off's label."""
