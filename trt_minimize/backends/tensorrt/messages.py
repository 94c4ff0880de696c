"""TensorRT says why it failed in its log, and Torch-TensorRT then raises about something else, or not at all."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from trt_minimize.errors import summarize

_LOG = "torch_tensorrt [TensorRT Conversion Context]"
_TACTIC_TIMING = re.compile("OutOfMemory|out of memory|workspace|skipping tactic|insufficient memory", re.I)
_NO_ENGINE = re.compile(
    "deserialize_cuda_engine|serialized_engine|cuda_engine|Failed to (build|create)|^Assertion\\w+:$"
)
_MOST_LINES = 3


@contextmanager
def tensorrt_errors(*, running: bool = False) -> Iterator[None]:
    """Raise TensorRT's own message. While `running`, a logged error is a failed launch, which some runtimes ignore."""
    lines: list[str] = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: lines.append(record.getMessage().strip())  # type: ignore[method-assign]
    logging.getLogger(_LOG).addHandler(handler)
    try:
        yield
    except Exception as error:
        # A tactic that does not fit is skipped. That is the cause only if nothing else explains a missing engine.
        no_engine = bool(_NO_ENGINE.search(summarize(error)))
        causes = [line for line in lines if not _TACTIC_TIMING.search(line)] or (lines if no_engine or running else [])
        if not causes:
            raise
        raise RuntimeError(_joined(causes) + ("" if no_engine else f" ({summarize(error, 120)})")) from error
    finally:
        logging.getLogger(_LOG).removeHandler(handler)
    if running and lines:
        raise RuntimeError(_joined(lines))


def _joined(lines: list[str]) -> str:
    return "TensorRT: " + "\n".join(list(dict.fromkeys(lines))[:_MOST_LINES])


@cache
def logger(trt: Any) -> Any:
    """For TensorRT's own API. It logs where Torch-TensorRT does, so that `tensorrt_errors` sees it."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            is_error = severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR)
            logging.getLogger(_LOG).log(logging.ERROR if is_error else logging.DEBUG, message)

    return Logger()
