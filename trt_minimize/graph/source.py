"""The lines of the user's source that made a node, or that led to an error."""

import re
import traceback
from pathlib import PurePath

from torch import fx

from trt_minimize.outcome import Line

_LONGEST_LINE = 200
_FRAME = re.compile(r'File "([^"]+)", line (\d+)(?:, in (\S+))?.*(?:\n +(?!File ")(\S.*))?')
_TORCH_FRAME = re.compile(r"[/\\]torch[/\\](nn|fx|export|_\w+)[/\\.]|[/\\]modelopt[/\\]torch[/\\]|^<")


def lines_of(node: fx.Node) -> list[Line]:
    """Those outside torch, from the outermost to the innermost."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [_line(*frame) for frame in frames if not _TORCH_FRAME.search(frame[0])]


def line_behind(error: BaseException) -> Line | None:
    """The line of the model at which an exporter raised: the one that it was tracing, or that made its current node."""
    frames = list(traceback.walk_tb(error.__traceback__))
    for frame, _ in reversed(frames):
        if isinstance(node := frame.f_locals.get("node"), fx.Node) and (lines := lines_of(node)):
            return lines[-1]

    found, is_in_model = None, False
    for each in traceback.StackSummary.extract(iter(frames)):
        is_in_model = not _TORCH_FRAME.search(each.filename) and (is_in_model or each.name == "forward")
        if is_in_model:
            found = _line(each.filename, str(each.lineno), each.name, each.line or "")
    return found


def _line(file: str, number: str, function: str, code: str) -> Line:
    return Line(f"{PurePath(file).name}:{number}", function, code[:_LONGEST_LINE])
