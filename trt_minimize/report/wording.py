"""A report as plain words and rows, which every view lays out and escapes in its own way."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from trt_minimize.report.model import Culprit, Entry, Error, Fix, Node, Report, faults

HEADINGS = ("Nodes", "Ops", "Module, source", "Kind", "Error")
_MOST_OPS = 6


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal or break a format."""
    return "".join(char if char == "\n" or _is_safe(char) else ascii(char)[1:-1] for char in text)


def inert(text: str) -> str:
    """`text` with nothing in it that the runner of a CI system would take for a command, even after an indent."""
    return re.sub(r"(?m)^([^\S\n]*)::", r"\1\\::", re.sub(r"##(?=\w*\[)", r"#\\#", text))


def _is_safe(char: str) -> bool:
    steers = unicodedata.bidirectional(char) in ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return not steers and unicodedata.category(char) not in ("Cc", "Cs", "Cn", "Zl", "Zp")


@dataclass(frozen=True)
class Row:
    """One fault, with its repeats folded in."""

    culprits: list[Culprit]
    cells: tuple[str, ...]  # under HEADINGS
    details: list[str]

    @property
    def title(self) -> str:
        return self.cells[0].partition("\n")[0]


def sections(report: Report) -> list[tuple[str, list[Row]]]:
    titled = (
        ("Culprits", report.culprits),
        ("Latent: wrong, but the model's outputs do not show it", report.latent),
        ("Suspects: they fail alone, and are not known to fail in the model", report.suspects),
        ("Fixed since the baseline", report.fixed or []),
    )
    return [(title, [_row(group, report) for group in faults(culprits)]) for title, culprits in titled if culprits]


def _row(group: list[Culprit], report: Report) -> Row:
    first = group[0]
    nodes = [node for culprit in group for node in culprit.nodes]
    most = max(Counter(culprit.graph for culprit in group).values())  # graphs repeat each other's nodes
    names = _span(first.nodes) + (f"\nand {most - 1} more like it" if most > 1 else "")
    ops = list(dict.fromkeys(short_op(node.op) for node in first.nodes))
    worst = max(group, key=lambda culprit: (culprit.error and culprit.error.value) or 0)
    marks = ["flaky" if first.flaky else "", "worse" if first.worse else first.status or ""]
    places = folded([n.module for n in nodes]), folded([n.source or "" for n in nodes], wildcards=False)
    cells = (
        names,
        "\n".join(ops[:_MOST_OPS] + ["..."] * (len(ops) > _MOST_OPS)),
        "\n".join(filter(None, places)),
        "\n".join(filter(None, [first.kind, *marks])),
        describe_error(worst.error, "\n"),
    )
    return Row(group, cells, _details(group, report))


def _span(nodes: list[Node]) -> str:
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


def folded(texts: list[str], wildcards: bool = True, most: int | None = 3) -> str:
    """The distinct texts; those that differ only in a number become one, as `block.{6,7}` does."""
    groups: dict[str, list[str]] = {}
    for text in dict.fromkeys(filter(None, texts)):
        groups.setdefault(re.sub(r"\d+", "0", text) if wildcards else text, []).append(text)
    shown = [
        "".join(_numbers(parts) for parts in zip(*(re.split(r"(\d+)", t) for t in group), strict=True))
        for group in groups.values()
    ]
    return "\n".join(shown if len(shown) <= (most or len(shown)) else [shown[0], "...", shown[-1]])


def describe_error(error: Error | None, separator: str = ", ") -> str:
    if error is None:
        return ""
    if error.detail:
        return error.detail
    if error.metric in ("top1", "cosine") and error.value is not None and error.allowed is not None:
        name = "top-1 agreement" if error.metric == "top1" else "cosine similarity"
        return f"{name} {1 - error.value:.6g}{separator}needs {1 - error.allowed:.6g}"
    value = "unbounded" if error.value is None else f"{error.value:.2g}"
    label = {
        "element": " in one element",
        "bulk": " without outliers",
        "tolerance": " times the tolerance",
        "compare_fn": " from compare_fn",
    }
    shown = value + label.get(error.metric, "" if error.metric in ("relative_l2", "exact") else f" by {error.metric}")
    return (
        shown
        if error.allowed is None or error.metric == "tolerance"
        else f"{shown}{separator}allowed {error.allowed:.2g}"
    )


def _details(group: list[Culprit], report: Report) -> list[str]:
    first = group[0]
    lines = [first.message] if first.message else []
    if first.kind == "drift":
        lines.append("No node is wrong: the rounding of these nodes adds up until the outputs miss.")
    if first.added_copy:
        lines.append("This is more of a known fault: the model has gained a copy of a layer that was already wrong.")
    if first.failure_rate is not None:
        lines.append(f"Flaky: it failed in {first.failure_rate:.0%} of tries.")
    if len(report.samples) > 1:
        lines.append("Exposed by " + ", ".join(dict.fromkeys(name for each in group for name in each.samples)) + ".")
    if graphs := dict.fromkeys(each.graph for each in group if each.graph):
        lines.append(f"It is in {', '.join(graphs)}.")
    if (call := min((each.first_call or 1 for each in group), default=1)) > 1 and report.calls:
        lines.append(f"It first goes wrong in {_call(report, call)}.")
    if first.needs_dynamic:
        lines.append("It needs the dynamic build: with fixed shapes it is right.")
    if first.static_cut:
        lines.append("It could be cut out only with fixed shapes.")
    if first.stage:
        lines.append(
            f"Stage: {first.stage}{f' {first.lowering_pass}' if first.lowering_pass else ''}. {first.explanation}"
        )
    if first.descent:
        lines.append(f"Inside: {first.descent.detail}")
    if repro := first.repro:
        data = (
            f"It holds real data: {', '.join(repro.real_data)}." if repro.real_data else "It holds none of your data."
        )
        state = "fails in a new process" if repro.verified else "did NOT fail in a new process"
        lines.append(f"Reproducer: {repro.folder} ({state}). {data}")
    return lines


def _call(report: Report, number: int) -> str:
    sample = report.calls[number - 1] if 0 < number <= len(report.calls) else "unknown"
    if sample.endswith(" (varied)"):
        return f"call {number}, whose inputs are {sample.removesuffix(' (varied)')} with other values"
    return sample if sample == f"call {number}" else f"call {number} ({sample})"


def backend_name(report: Report) -> str:
    name = str(report.environment.get("backend") or report.settings.get("backend") or "the backend")
    return {"tensorrt": "TensorRT", "nvfuser": "nvFuser"}.get(name, f"the {name} backend")


def verdict(report: Report) -> str:
    if report.verdict == "inconclusive":
        return f"INCONCLUSIVE: {report.message}"
    measures = {"relative_l2": "relative L2 error ", "top1": "", "cosine": ""}
    error = f" ({measures.get(report.error.metric, 'error: ')}{describe_error(report.error)})" if report.error else ""
    if report.verdict == "pass":
        return f"PASS: the lowered model matches PyTorch{error}."
    return (
        f"FAIL: the lowered model does not match PyTorch{error}." if error else "FAIL: the lowered model does not run."
    )


def summary(report: Report) -> list[str]:
    """The lines under the verdict."""
    lines = []
    if report.cosine is not None:
        top1 = f", and top-1 agrees on {report.top1.agreeing} of {report.top1.rows}" if report.top1 else ""
        against = f"Against PyTorch in {report.reference}, the" if report.reference else "The"
        lines.append(f"{against} cosine similarity is {report.cosine:.6f}{top1}.")
    count = plural(len(report.culprits), "culprit")
    if report.verdict == "fail":
        if report.complete:
            lines.append(f"{count}, verified complete: with these in PyTorch and the rest lowered, the model matches.")
        elif report.settings.get("verdict_only"):
            lines.append("No culprit was looked for: --verdict-only stops here.")
        else:
            lines.append(f"{count}, NOT verified complete: there may be more.")
        if report.first_call and (report.first_call > 1 or len(report.samples) != 1):
            lines.append(f"The first call that goes wrong is {_call(report, report.first_call)}.")
        if report.region:
            lines.append(f"When the search stopped, it had narrowed a fault to {_span(report.region)}.")
        if report.ranking and not report.complete:
            lines.append(f"The rounding of these nodes matters most: {', '.join(report.ranking[:8])}.")
        if report.message and all(report.message != culprit.message for culprit in report.culprits):
            lines.append(f"The whole model: {report.message}")
    if report.fixed is not None:
        new, worse = sum(c.status == "new" for c in report.culprits), sum(c.worse for c in report.culprits)
        known = f"{len(report.culprits) - new} known" + (f" ({worse} now worse)" if worse else "")
        lines.append(
            f"Against the baseline: {new} new, {known}, {len(report.fixed)} fixed. {report.regression}".strip()
        )
    lines += (f"Changed: {change}" for change in report.changed)
    if (coverage := report.coverage).nodes:
        ops = Counter(re.sub(r"(_\d+)?( \(as lowered\))?$", "", name) for name in coverage.in_pytorch)
        left = ", ".join(op + f" ({count} nodes)" * (count > 1) for op, count in ops.most_common(5))
        left += ", ..." * (len(ops) > 5)
        lines.append(
            f"{coverage.lowered} of {plural(coverage.nodes, 'node')} ran in {backend_name(report)}"
            + (f"; PyTorch ran {left}." if left else ".")
        )
    shown = report.unscanned[:5] if report.verdict == "fail" else []
    lines += (f"Not scanned alone: {_span(each.nodes)} ({each.reason})" for each in shown)
    if rest := len(report.unscanned) - len(shown):
        more = " more" * bool(shown)
        lines.append(f"The JSON report lists {rest}{more} of the nodes that could not be scanned alone.")
    if report.tolerance_rules:
        lines.append(f"Tolerance rules that changed a result: {', '.join(report.tolerance_rules)}.")
    return lines + [f"Note: {note}" for note in report.notes]


def setup(report: Report) -> str:
    facts = [f"{key} {value}" for key, value in report.environment.items() if value and not isinstance(value, dict)]
    options = report.environment.get("compile_options")
    facts += (f"{key}={value}" for key, value in (options.items() if isinstance(options, dict) else ()))
    return ", ".join([f"{plural(report.stats.builds, 'build')} in {report.stats.seconds:.1f} s", *facts])


def describe_fix(fix: Fix) -> list[str]:
    if not fix.verified:
        return [f"No fix: {fix.description}"]
    before = describe_error(fix.error_before) or "a failed build"
    lines = [
        f"Fix, verified on the whole model: {fix.description}.",
        f"Error before: {before}. After: {describe_error(fix.error_after)}.",
        f"{fix.lowered_share or 0:.0%} of the nodes still run in the backend"
        + (f", and {fix.fp32_share:.0%} compute in fp32." if fix.fp32_share else "."),
    ]
    if fix.latency_ms is not None:
        unfixed = f", against {fix.unfixed_latency_ms:,.2f} ms without the fix" if fix.unfixed_latency_ms else ""
        lines.append(f"A call takes {fix.latency_ms:,.2f} ms{unfixed}.")
    return lines + [f"The fixed model is saved as {fix.saved}, and matched when a new process loaded it."] * bool(
        fix.saved
    )


def fix_code(fix: Fix) -> list[tuple[str, str]]:
    """Each way to apply a fix, under a title."""
    ways = ("To apply it in your own code:", fix.recipe), ("To apply it with trt-minimize:", fix.code)
    return [(title, code) for title, code in ways if code]


def entry_result(entry: Entry) -> str:
    """One hunt of a suite, in a few words."""
    if entry.report is None:
        return "broken"
    report = entry.report
    new = f", {sum(c.status == 'new' for c in report.culprits)} new" if report.fixed is not None else ""
    return report.verdict + (f": {plural(len(report.culprits), 'culprit')}{new}" if report.verdict == "fail" else "")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
