"""Keeping the libraries' chatter to ourselves. Imports no torch."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO


@contextmanager
def hushed(level: int = logging.WARNING) -> Iterator[None]:
    """Drop warnings and log records up to `level`, and what torch writes to `sys.stderr` when an export fails."""
    before = logging.root.manager.disable
    logging.disable(max(before, level))
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
