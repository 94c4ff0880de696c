"""What a report says of a hunt as a whole: how sure its list is, what was tested, and what that took."""

import re
import textwrap
from collections import Counter

from trt_minimize import registry
from trt_minimize.outcome import signature
from trt_minimize.report.model import Entry, Report, Sizes
from trt_minimize.report.wording import backend_name, describe_call, describe_error, plural, span

_REFERENCES = {
    "function": "your own uncompiled code",
    "graph": "each graph in PyTorch, since your own code cannot safely be called twice. A missing guard would not show",
    "program": "the exported program in PyTorch",
}
_RULES = {
    "ties": "the order of equal values",
    "cancellation": "sums whose terms cancel",
    "tf32": "the rounding of TF32",
    "fp16_sums": "sums that are kept in fp16",
    "steps": "values on the boundary between two quantization steps",
    "parts": "the scale of each part of a concatenation",
    "predicate": "the shape of a branch's condition",
}


def lines(report: Report) -> list[str]:
    """The lines that follow the faults."""
    lines = [_tried(each, bool(report.settings.get("sweep"))) for each in report.sizes if report.verdict == "pass"]
    if report.cosine is not None and _cosine_tells(report):
        against = f" to PyTorch's outputs in {report.reference}" if report.reference else ""
        lines.append(f"The cosine similarity{against} is {report.cosine:.6f}.")
    if report.calls_compared and report.compared_with and report.verdict == "pass":
        calls = "The one call was" if report.calls_compared == 1 else f"All {report.calls_compared:,} calls were"
        lines.append(f"{calls} compared with {_REFERENCES[report.compared_with]}.")
    if report.parts and report.verdict != "inconclusive":
        parts = " and ".join(f"model.{part}" if part else "the model" for part in sorted(report.parts))
        backend = registry.describe(str(report.environment.get("backend")))
        how = (
            "It exported"
            if backend.exports
            else "Through torch.compile, it lowered"
            if backend.compiles
            else "PyTorch ran"
        )
        lines.append(f"It was judged on {plural(len(report.samples), 'sample')}. {how} {parts}.")
    count = plural(len(report.culprits), "culprit")
    if report.culprits and all(each.is_of_modules for each in report.culprits):
        count = plural(sum(len(each.nodes) for each in report.culprits), "module")
    if report.verdict == "fail":
        if report.complete and not any(each.nodes for each in report.culprits):
            pass
        elif report.complete and report.verified_by == "reproduction":
            lines.append(
                "The list is verified by reproduction, with no second build of the whole model: the culprits alone "
                "give the same wrong outputs as your build, and each segment of the rest is right."
            )
        elif report.complete:
            held = "run in PyTorch in full precision" if report.settings.get("precision") else "run in PyTorch"
            if any(modules := [each.is_of_modules for each in report.culprits]):
                held = "kept in fp32" if all(modules) else "kept in fp32 or in PyTorch"
            held = "left unquantized" if report.quantization == "loss" else held
            these = f"this {count[2:]} is" if count.startswith("1 ") else f"these {count} are"
            lines.append(f"The list is verified complete: the model matches when {these} {held}.")
        elif report.settings.get("verdict_only"):
            lines.append("No culprit was looked for, because of --verdict-only.")
        else:
            found = f"The list of {count} is NOT verified complete, so there may be more."
            nothing = (
                "No culprit was found."
                if report.finished
                else "The search was stopped before it had confirmed a culprit."
            )
            lines.append(found if report.culprits else nothing)
        has_call = report.error or any(each.nodes for each in report.culprits)
        if report.smallest_failing_shape:
            lines.append(f"The smallest shape that went wrong is {report.smallest_failing_shape}.")
        elif (
            has_call and report.first_call and not report.parts and (report.first_call > 1 or len(report.samples) != 1)
        ):
            lines.append(f"The first call that goes wrong is {describe_call(report, report.first_call)}.")
        if report.region:
            lines.append(f"When the search stopped, it had narrowed a fault to {span(report.region)}.")
        if report.ranking and not (report.complete or report.parts):
            lines.append(f"The rounding of these nodes matters most: {', '.join(report.ranking[:8])}.")
        if report.message and not any(_same_message(report.message, each.message) for each in report.culprits):
            lines.append(f"The whole model fails with: {report.message}" if report.error is None else report.message)
    if report.fixed is not None:
        new, worse = sum(c.status == "new" for c in report.culprits), sum(c.worse for c in report.culprits)
        known = f"{len(report.culprits) - new} known" + (f" ({worse} now worse)" if worse else "")
        lines.append(
            f"Against the baseline: {new} new, {known}, {len(report.fixed)} fixed. {report.regression}".strip()
        )
        if report.verdict == "fail" and report.exit_code == 3:
            lines.append("The exit code is 3, because a list that is not complete may be hiding a new fault.")
    lines += (f"Changed: {change}" for change in report.changed)
    if (coverage := report.coverage).nodes and (coverage.lowered or report.verdict != "fail"):
        ops = Counter(re.sub(r"(_\d+)?( \(as lowered\))?$", "", name) for name in coverage.in_pytorch)
        left = ", ".join(op + f" ({count} nodes)" * (count > 1) for op, count in ops.most_common(5))
        left += ", ..." * (len(ops) > 5)
        lines.append(
            f"{coverage.lowered} of {plural(coverage.nodes, 'node')} ran in {backend_name(report)}"
            + (f"; PyTorch ran {left}." if left else ".")
        )
    reasons = {signature("build_error", each.reason): each for each in reversed(report.unscanned)}
    shown = [each for each in report.unscanned if each in reasons.values()][:3] if report.verdict == "fail" else []
    lines += (f"{span(each.nodes)} could not be tested alone: {each.reason}" for each in shown)
    if rest := len(report.unscanned) - len(shown):
        lines.append(
            f"{plural(rest, 'more node' if shown else 'node')} could not be tested alone. The JSON report says why."
        )
    if rules := [_RULES.get(rule, rule) for rule in report.tolerance_rules]:
        lines.append(f"The comparison took into account {' and '.join(rules)}.")
    return lines + [f"Note: {note}" for note in report.notes]


def _tried(sizes: Sizes, has_swept: bool) -> str:
    allowed = f"be {sizes.low} or more" if sizes.high is None else f"be {sizes.low} to {sizes.high}"
    tried = ", ".join(map(str, sizes.tried))
    if sizes.high is not None and len(sizes.tried) > sizes.high - sizes.low:
        return f"Dimension {sizes.dim} of {sizes.input} may {allowed}, and each size was tried."
    more = "" if has_swept else " --sweep tries more."
    return f"Dimension {sizes.dim} of {sizes.input} may {allowed}, and was tried at {tried}.{more}"


def _cosine_tells(report: Report) -> bool:
    """It was asked for, or it helps to choose a `--metric` for a loss of precision. The verdict may have it already."""
    is_loss = bool(report.culprits) and all(each.kind == "drift" for each in report.culprits)
    metrics = report.settings.get("metrics", ())
    is_wanted = "cosine" in metrics if metrics else is_loss
    return is_wanted and not (report.error and report.error.metric in ("cosine", "non_finite"))


def _same_message(first: str, second: str) -> bool:
    return signature("build_error", first) == signature("build_error", second)


def effort(report: Report) -> str:
    cached = f", and took {plural(report.stats.cached, 'result')} from the cache" if report.stats.cached else ""
    if not report.stats.builds:
        return f"The hunt took {report.stats.seconds:.1f} s."
    return f"The hunt made {plural(report.stats.builds, 'build')} in {report.stats.seconds:.1f} s{cached}."


def versions(report: Report) -> str:
    facts = [f"{key} {value}" for key, value in report.environment.items() if value and not isinstance(value, dict)]
    options = report.environment.get("compile_options")
    facts += (f"{key}={value}" for key, value in (options.items() if isinstance(options, dict) else ()))
    return ", ".join(facts)


def entry_result(entry: Entry) -> str:
    """One hunt of a suite, in a few words."""
    if entry.report is None:
        return "broken"
    report = entry.report
    new = f", {sum(c.status == 'new' for c in report.culprits)} new" if report.fixed is not None else ""
    return report.verdict + (f": {plural(len(report.culprits), 'culprit')}{new}" if report.verdict == "fail" else "")


def entry_error(entry: Entry) -> str:
    message = entry.report.message if entry.report else entry.error
    return describe_error(entry.report.error if entry.report else None) or textwrap.shorten(message or "", 100)
