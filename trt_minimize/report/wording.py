"""The words that reports and messages share: names, errors and the verdict, and how to print them safely."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from trt_minimize import registry
from trt_minimize.report.model import Error, Node, Report

EXACT_TIE = "chooses among values that are exactly equal"
_BROKEN: dict[str | None, str] = {
    "crash": "FAIL: the process crashes when the model is built or run.",
    "timeout": "FAIL: the model hangs when it is built or run.",
}
_REFERENCES = {
    None: "PyTorch",
    "engine": "the quantized model in PyTorch",
    "loss": "the unquantized model",
    "onnxruntime": "the model's graph in ONNX Runtime, unoptimized and in fp32",
    "stored_outputs": "those stored with the test data",
}
_MEASURES = {
    "relative_l2": "relative L2 error",
    "element": "worst element's error",
    "bias": "error in one direction",
    "bulk": "error without outliers",
    "tolerance": "error over tolerance",
    "compare_fn": "compare_fn score",
    "exact": "share of wrong elements",
    "kl": "KL divergence",
}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal or break a format."""
    return "".join(char if char == "\n" or _is_safe(char) else ascii(char)[1:-1] for char in text)


def inert(text: str) -> str:
    """`text` with nothing in it that the runner of a CI system would take for a command, even after an indent."""
    return re.sub(r"(?m)^([^\S\n]*)::", r"\1\\::", re.sub(r"##(?=\w*\[)", r"#\\#", text))


def _is_safe(char: str) -> bool:
    steers = unicodedata.bidirectional(char) in ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return not steers and unicodedata.category(char) not in ("Cc", "Cs", "Cn", "Zl", "Zp")


def span(nodes: list[Node]) -> str:
    names = list(dict.fromkeys(node.name for node in nodes))
    if len(names) <= 2:
        return " + ".join(names)
    return f"{names[0]} .. {names[-1]} ({len(names)} nodes)"


def short_op(op: str) -> str:
    return op.removesuffix(".default").removeprefix("aten.")


def _numbers(parts: tuple[str, ...]) -> str:
    if len(set(parts)) == 1:
        return parts[0]
    numbers = sorted(set(map(int, parts)))
    is_run = len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{{{numbers[0]}..{numbers[-1]}}}" if is_run else f"{{{','.join(map(str, numbers))}}}"


def _patterns(texts: list[list[str]]) -> list[str]:
    """Each text is in parts. A pattern stands for every combination of its numbers, so it may have to be split."""
    columns = list(zip(*texts, strict=True))
    if math.prod(len(set(column)) for column in columns) == len(texts):
        return ["".join(map(_numbers, columns))]
    at = next(at for at, column in enumerate(columns) if len(set(column)) > 1)
    return [each for part in dict.fromkeys(columns[at]) for each in _patterns([t for t in texts if t[at] == part])]


def folded(texts: list[str], wildcards: bool = True, most: int | None = 3) -> str:
    """The distinct texts; those that differ only in a number become one, as `block.{6,7}` does."""
    groups: dict[str, list[str]] = {}
    for text in dict.fromkeys(filter(None, texts)):
        groups.setdefault(re.sub(r"\d+", "0", text) if wildcards else text, []).append(text)
    shown = [text for group in groups.values() for text in _patterns([re.split(r"(\d+)", each) for each in group])]
    return "\n".join(shown if len(shown) <= (most or len(shown)) else [shown[0], "...", shown[-1]])


def in_one_line(texts: Iterable[str]) -> str:
    """As `folded`, with none left out."""
    return folded(list(texts), most=None).replace("\n", ", ")


def modules_in_words(paths: list[str]) -> str:
    """A path that is only a number, as in a `Sequential`, would read as a count."""
    return in_one_line(f"model[{path}]" if path.isdigit() else path for path in paths)


def describe_error(error: Error | None, separator: str = ", ") -> str:
    if error is None:
        return ""
    if error.detail:
        return error.detail
    if error.metric in ("top1", "cosine") and error.value is not None:
        name = "top-1 agreement" if error.metric == "top1" else "cosine similarity"
        digits = max(6, 1 - math.floor(math.log10(error.allowed or 1)))  # enough to tell a miss from the limit
        needs = "" if error.allowed is None else f"{separator}needs {1 - error.allowed:.{digits}g}"
        return f"{name} {1 - error.value:.{digits}g}{needs}"
    value = "unbounded" if error.value is None else f"{error.value:.2g}"
    limit = "" if error.allowed is None else f"{separator}limit {error.allowed:.2g}"
    return f"{_MEASURES.get(error.metric, error.metric)} {value}{limit}"


def describe_call(report: Report, number: int) -> str:
    sample = report.calls[number - 1] if 0 < number <= len(report.calls) else "unknown"
    if sample.endswith(" (varied)"):
        return f"call {number}, whose inputs are {sample.removesuffix(' (varied)')} with other values"
    return sample if sample == f"call {number}" else f"call {number} ({sample})"


def backend_name(report: Report) -> str:
    return backend_title(str(report.environment.get("backend") or report.settings.get("backend") or ""))


def backend_title(name: str) -> str:
    if not name:
        return "the backend"
    return registry.describe(name).title or f"the {name} backend"


def verdict(report: Report) -> str:
    if report.verdict == "pass" and report.compared_with == "graph":
        return f"{_verdict(report)} Only the graphs were judged, and not the code around them."
    if report.verdict == "fail" and report.exit_code == 0:
        return f"{_verdict(report)} Nothing is new since the baseline, so the exit code is 0."
    return _verdict(report)


def _verdict(report: Report) -> str:
    if report.verdict == "inconclusive":
        return f"INCONCLUSIVE: {report.message}"
    if report.error is None:
        broken = _BROKEN.get(report.failure, "FAIL: the model cannot be built or run.")
        return f"PASS: the outputs match {reference_name(report)}." if report.verdict == "pass" else broken
    top1 = f"top-1 agrees on {report.top1.agreeing} of {report.top1.rows}" if report.top1 else ""
    measures = "; ".join(filter(None, [describe_error(report.error), top1]))
    what = "task's results" if report.settings.get("task") else "outputs"
    match = f"PASS: the {what} match" if report.verdict == "pass" else f"FAIL: the {what} do not match"
    return f"{match} {reference_name(report)} ({measures})."


def reference_name(report: Report) -> str:
    return _REFERENCES[report.onnx_reference or report.quantization]


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def options_in_words(options: Mapping[str, Any]) -> list[str]:
    return [f"compile with {key}={value!r}" for key, value in options.items()]


def milliseconds(ms: float, spread: float | None) -> str:
    digits = max(0, 2 - math.floor(math.log10(ms or 1)))
    return f"{ms:,.{digits}f} ms" + ("" if spread is None else f" (spread {spread:,.{digits}f})")


def timing_caveat(report: Report) -> str:
    """A sentence, after a space, unless the times are TensorRT's."""
    if backend_name(report) == "TensorRT":
        return ""
    where = "the CPU" if report.environment.get("device") == "cpu" else "this GPU"
    return f" These are times of {backend_name(report)} on {where}, and tell nothing about TensorRT."
