"""What a report says of a hunt as a whole: how sure its list is, what was tested, and what that took."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator

from trt_minimize import registry
from trt_minimize.outcome import signature
from trt_minimize.report.model import Culprit, Entry, Report, Sizes, count_of
from trt_minimize.report.wording import backend_name, describe_call, describe_error, plural, span

_REFERENCES = {
    "function": "your own uncompiled code",
    "graph": "each graph in PyTorch, since your own code cannot safely be called twice. A missing guard would not show",
    "program": "the exported program in PyTorch",
}
_RULES = {
    "ties": "the order of equal values",
    "cancellation": "sums whose terms cancel",
    "low_precision": "the rounding of the ops that compute in low precision",
    "unwritten": "elements that nothing writes to",
    "tf32": "the rounding of TF32",
    "fp16_sums": "sums that are kept in fp16",
    "steps": "values on the boundary between two quantization steps",
    "random": "results that are random in PyTorch",
    "parts": "the scale of each part of an output",
    "predicate": "the shape of a branch's condition",
}


def lines(report: Report) -> Iterator[str]:
    """Those that follow the faults."""
    if report.verdict == "pass":
        yield from (_tried(each, bool(report.settings.get("sweep"))) for each in report.sizes)
    if report.cosine is not None and _cosine_tells(report):
        against = f" to PyTorch's outputs in {report.reference}" if report.reference else ""
        yield f"The cosine similarity{against} is {report.cosine:.6f}."
    if report.calls_compared and report.compared_with and report.verdict == "pass":
        calls = "The one call was" if report.calls_compared == 1 else f"All {report.calls_compared:,} calls were"
        yield f"{calls} compared with {_REFERENCES[report.compared_with]}."
    if report.parts and report.verdict != "inconclusive":
        yield _task(report)
    if report.verdict == "fail":
        if sureness := _sureness(report):
            yield sureness
        yield from _leads(report)
    if report.fixed is not None:
        new, worse = sum(c.status == "new" for c in report.culprits), sum(c.worse for c in report.culprits)
        known = f"{len(report.culprits) - new} known" + (f" ({worse} now worse)" if worse else "")
        yield f"Against the baseline: {new} new, {known}, {len(report.fixed)} fixed. {report.regression}".strip()
        if report.verdict == "fail" and report.exit_code == 3:
            yield "The exit code is 3, because a list that is not complete may be hiding a new fault."
    yield from (f"Changed: {change}" for change in report.changed)
    if report.coverage.nodes and (report.coverage.lowered or report.verdict != "fail"):
        yield _coverage(report)
    reasons = {signature("build_error", each.reason): each for each in reversed(report.unscanned)}
    shown = (
        [each for each in report.unscanned if any(each is its for its in reasons.values())][:3]
        if report.verdict == "fail"
        else []
    )
    yield from (f"{span(each.nodes)} could not be tested alone: {each.reason}" for each in shown)
    if rest := len(report.unscanned) - len(shown):
        yield f"{plural(rest, 'more node' if shown else 'node')} could not be tested alone. The JSON report says why."
    if rules := [_RULES.get(rule, rule) for rule in report.tolerance_rules]:
        yield f"The comparison took into account {' and '.join(rules)}."
    yield from (f"Note: {note}" for note in report.notes)


def _task(report: Report) -> str:
    parts = " and ".join(f"model.{part}" if part else "the model" for part in sorted(report.parts))
    backend = registry.describe(str(report.environment.get("backend")))
    if backend.exports:
        how = "It exported"
    else:
        how = "Through torch.compile, it lowered" if backend.compiles else "PyTorch ran"
    return f"It was judged on {plural(len(report.samples), 'sample')}. {how} {parts}."


def _sureness(report: Report) -> str:
    """Whether the list of culprits is complete, and what shows that."""
    modules = [each.is_of_modules for each in report.culprits]
    count, noun = count_of(report.culprits), "culprit"
    if modules and all(modules):
        count, noun = sum(len(each.nodes) for each in report.culprits), "module"
    if not report.complete:
        if report.settings.get("verdict_only"):
            return "No culprit was looked for, because of --verdict-only."
        if report.culprits:
            return f"The list of {plural(count, noun)} is NOT verified complete, so there may be more."
        return (
            "No culprit was found." if report.finished else "The search was stopped before it had confirmed a culprit."
        )
    if not any(each.nodes for each in report.culprits):
        return ""
    if report.verified_by == "reproduction":
        return (
            "The list is verified by reproduction, with no second build of the whole model: the culprits alone "
            "give the same wrong outputs as your build, and each segment of the rest is right."
        )
    unquantized = [_is_left_unquantized(each, report) for each in report.culprits if each.nodes]
    count = sum(bool(each.nodes) for each in report.culprits) if report.onnx_file else count
    if any(unquantized):
        how = "left unquantized" if all(unquantized) else "left unquantized or kept in fp32, each as it needs"
    elif report.onnx_file:
        these = "this culprit" if count == 1 else f"these {count} culprits"
        is_flaky = any(each.flaky for each in report.culprits)
        what = "the model" if report.settings.get("built_parts") else report.onnx_file
        who = "a barrier splits, or the reference computes," if is_flaky else "the reference computes"
        return f"The list is verified complete: {what} matches when {who} {these}."
    elif any(modules):
        how = "kept in fp32" if all(modules) else "kept in fp32 or in PyTorch"
    else:
        how = "run in PyTorch in full precision" if report.settings.get("precision") else "run in PyTorch"
    if not (report.onnx_file or all(each.nodes for each in report.culprits)):
        return f"The list is verified complete: a graph rebuilt from the model matches when these nodes are {how}."
    these = f"this {noun} is" if count == 1 else f"these {count} {noun}s are"
    is_of_model = report.parts or (report.fix and report.fix.changes.parts) or not any(c.graph for c in report.culprits)
    return f"The list is verified complete: {'the model' if is_of_model else 'each graph'} matches when {these} {how}."


def _leads(report: Report) -> Iterator[str]:
    """What else is known of a failure."""
    has_call = not report.parts and (report.error or any(each.nodes for each in report.culprits))
    is_obvious = report.first_call == 1 and len(report.samples) == 1
    if report.smallest_failing_shape:
        yield f"The smallest shape that went wrong is {report.smallest_failing_shape}."
    elif report.first_call and has_call and not is_obvious:
        yield f"The first call that goes wrong is {describe_call(report, report.first_call)}."
    if report.region:
        yield f"When the search stopped, it had narrowed a fault to {span(report.region)}."
    if report.ranking and not (report.complete or report.parts):
        yield f"The rounding of these nodes matters most: {', '.join(report.ranking[:8])}."
    said = {signature("build_error", each.message) for each in report.culprits}
    if report.message and signature("build_error", report.message) not in said:
        yield f"The whole model fails with: {report.message}" if report.error is None else report.message


def _coverage(report: Report) -> str:
    coverage = report.coverage
    ops = Counter(re.sub(r"(_\d+)?( \(as lowered\))?$", "", name) for name in coverage.in_pytorch)
    left = [f"{op} ({count} nodes)" if count > 1 else op for op, count in ops.most_common()]
    if len(left) > 5:
        left[5:] = ["..."]
    ran = f"{coverage.lowered} of {plural(coverage.nodes, 'node')} ran in {backend_name(report)}"
    return f"{ran}; PyTorch ran {', '.join(left)}." if left else f"{ran}."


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


def effort(report: Report) -> str:
    cached = f", and took {plural(report.stats.cached, 'result')} from the cache" if report.stats.cached else ""
    if not report.stats.builds:
        return f"The hunt took {report.stats.seconds:.1f} s." if report.stats.seconds else ""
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


def _is_left_unquantized(culprit: Culprit, report: Report) -> bool:
    """Against the model in float, so is a quantized layer that does not build."""
    has_quantizer = any("quantize" in node.op for node in culprit.nodes)
    return culprit.kind == "quantization" or (has_quantizer and report.quantization == "loss")
