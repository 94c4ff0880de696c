"""What a report tells its reader to do: the fix, and the next step."""

import pprint
from collections.abc import Iterator

from trt_minimize.report.model import Fix, Report
from trt_minimize.report.wording import backend_name, describe_error, milliseconds, plural, timing_caveat
from trt_minimize.settings import HOLDOUT

_FAULTS = ("wrong_value", "build_error", "crash", "timeout")
_AUTOCAST = "The same nodes in an fp32 export, for ModelOpt's AutoCast, whose own result was not tested:"


def next_step(report: Report) -> str:
    """The one thing that is most worth doing now, if there is one."""
    kinds, asked = {culprit.kind for culprit in report.culprits}, report.settings
    if report.verdict != "fail" or report.exit_code == 0:
        return ""
    if not kinds and asked.get("verdict_only"):
        return "Next: run it again without --verdict-only, to find the nodes at fault."
    if not any(culprit.nodes for culprit in report.culprits):
        return ""
    if not asked.get("fix"):
        is_tie = any(culprit.kind == "drift" and culprit.message for culprit in report.culprits)
        if kinds <= {"drift", "quantization"} and not (is_tie or asked.get("metrics")):
            return (
                "Next: say how much error your task can bear, as with --metric top1=0.99, and add --fix to meet that."
            )
        return "Next: add --fix to find the smallest change that makes the outputs match."
    is_backends = any(
        each.kind in _FAULTS and each.stage not in ("precision", "built_file") for each in report.culprits
    )
    if is_backends and not (asked.get("repro") or asked.get("backend") == "eager"):
        flags = "--repro DIR" if asked.get("explain") else "--explain --repro DIR"
        return f"Next: add {flags} to write a bug report for the backend's maintainers."
    return ""


def describe_fix(fix: Fix, report: Report) -> Iterator[str]:
    if not (fix.verified or fix.changes.parts):
        yield f"No fix was found: {fix.description}"
        return
    yield f"{'Fix' if fix.verified else 'The best fix so far, which is NOT verified'}: {fix.description}."
    if report.verdict != "pass":  # otherwise the table of precisions has its figures
        yield from _effect(fix)
    if (share := fix.lowered_share) is not None:
        nodes = "All nodes" if share == 1 else f"{min(share, 0.99):.0%} of the nodes"
        in_fp32 = f", and {max(fix.fp32_share, 0.01):.0%} of them now compute in fp32" if fix.fp32_share else ""
        yield f"{nodes} still run in {backend_name(report)}{in_fp32}."
    if fix.precise_share is not None:
        kept = "unquantized" if fix.changes.unquantized_modules else "in fp32"
        yield f"{fix.precise_share:.1%} of the weights stay {kept}."
    is_tuned = fix.changes.fp32_nodes or fix.changes.unquantized_nodes or fix.precise_share is not None
    has_seen_all = fix.samples_searched and not fix.samples_held_out
    if fix.verified and is_tuned and has_seen_all:
        yield (
            f"It was tested only on the {plural(fix.samples_searched, 'sample')} that it was tuned on, which shows "
            f"little about new data. Give more samples, and --holdout {HOLDOUT}."
        )
    if fix.latency_is_steady and fix.latency_ms and fix.unfixed_latency_ms:
        after = milliseconds(fix.latency_ms, fix.latency_spread_ms)
        before = milliseconds(fix.unfixed_latency_ms, fix.unfixed_latency_spread_ms)
        yield f"A call takes {after}, against {before} without the fix.{timing_caveat(report)}"
    takes_other_shapes = fix.recipe or fix.changes.parts or report.sizes
    if fix.code and not (takes_other_shapes or fix.saved):  # a note says so of a saved one
        yield "The fixed model takes only the shapes of your samples. --profile makes them dynamic."
    is_a_file = fix.changes.edits_onnx or (fix.changes.precision and not fix.code)
    if is_a_file and not report.settings.get("save_fix"):
        yield "--save-fix OUT.onnx writes the fixed file."
    if saved := ", ".join(filter(None, [fix.saved, *fix.saved_parts.values()])):
        how = "it was built from there" if "onnx" in report.environment else "a new process loaded it"
        yield f"The fixed model is saved as {saved}, and matched when {how}."


def _effect(fix: Fix) -> Iterator[str]:
    before = f"Without it: {describe_error(fix.error_before) or 'the build fails'}."
    if fix.changes.parts or fix.samples_held_out:
        yield from _scores(fix)
        yield before
    else:
        yield f"With it, the whole model matches ({describe_error(fix.error_after)}). {before}"


def _scores(fix: Fix) -> Iterator[str]:
    if fix.error_after:
        yield f"On the {plural(fix.samples_searched, 'sample')} of the search: {describe_error(fix.error_after)}."
    if fix.error_held_out:
        tries = (
            f" It is the last of {fix.held_out_tries} fixes that were tested there." if fix.held_out_tries > 1 else ""
        )
        yield f"On the {plural(fix.samples_held_out, 'sample')} held out: {describe_error(fix.error_held_out)}.{tries}"


def fix_code(fix: Fix) -> Iterator[tuple[str, str]]:
    """The code of a fix under its title: plain PyTorch if there is such, since all do the same."""
    if fix.recipe:
        yield "To apply it in your own code:", fix.recipe
    elif fix.code:
        yield "To apply it with trt-minimize:", fix.code
    if fix.nodes_to_exclude:
        yield _AUTOCAST, f"nodes_to_exclude = {pprint.pformat(fix.nodes_to_exclude, width=100, compact=True)}"
