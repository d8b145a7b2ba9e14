"""Limits on the size of one request. docs/api.md lists them for users."""

MAX_BODY_BYTES = 16 * 2**20
PROXY_BYTES = 256 * 2**10
"""A worker allows this much more, for the `kv_transfer_params` that a router adds to a body."""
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
"""The size of a schema, regex, choice or grammar, or of all the tool schemas that are enforced."""
MAX_LABEL_CHARS = 1024
"""The length of `cache_salt`, `request_id` and a hand-off's label."""
