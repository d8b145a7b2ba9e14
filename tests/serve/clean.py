def is_clean(status):
    """Whether a worker holds nothing, as an idle one must."""
    held = status.requests, status.pages.held, status.index_slots.used, status.handoffs.open
    return not any(held)
