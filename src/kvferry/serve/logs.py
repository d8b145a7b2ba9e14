"""One log format for the processes that share a terminal."""

import logging
import os
import sys


def configure_logging(process_name: str) -> None:
    """Send kvferry's log to standard error, from the level in KVFERRY_LOG_LEVEL (default: info)."""
    erase_spinner = "\r\x1b[K" if sys.stderr.isatty() else ""
    logging.basicConfig(
        format=f"{erase_spinner}%(asctime)s {process_name}[%(process)d] %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
    )
    level = os.environ.get("KVFERRY_LOG_LEVEL", "info").upper()
    logging.getLogger("kvferry").setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
