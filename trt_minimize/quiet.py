"""Keeping the libraries' chatter to ourselves. Imports no torch."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO


@contextmanager
def hushed() -> Iterator[None]:
    """Drop warnings and log records below errors, and what torch writes to `sys.stderr` when an export fails."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
