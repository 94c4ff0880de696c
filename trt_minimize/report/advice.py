"""What a report tells its reader to do: the fix, and the next step."""

import pprint

from trt_minimize.report.model import Fix, Report
from trt_minimize.report.wording import backend_name, describe_error, plural
from trt_minimize.settings import HOLDOUT

_FAULTS = ("wrong_value", "build_error", "crash", "timeout")
_AUTOCAST = "The same nodes in an fp32 export, for ModelOpt's AutoCast, whose own result was not tested:"


def next_step(report: Report) -> str:
    """The one thing that is most worth doing now, if there is one."""
    kinds, asked = {culprit.kind for culprit in report.culprits}, report.settings
    is_loss = kinds <= {"drift", "quantization"}
    if report.verdict != "fail" or report.exit_code == 0 or (kinds and not any(c.nodes for c in report.culprits)):
        return ""
    if not kinds:
        return "Next: run it again without --verdict-only, to find the nodes at fault." * bool(
            asked.get("verdict_only")
        )
    is_tie = any(culprit.kind == "drift" and culprit.message for culprit in report.culprits)
    if is_loss and not (is_tie or asked.get("metrics") or asked.get("fix")):
        return "Next: say how much error your task can bear, as with --metric top1=0.99, and add --fix to meet that."
    if not asked.get("fix"):
        return "Next: add --fix to find the smallest change that makes the outputs match."
    is_backends = any(each.kind in _FAULTS and each.stage != "precision" for each in report.culprits)
    if is_backends and not (asked.get("repro") or asked.get("backend") == "eager"):
        flags = "--repro DIR" if asked.get("explain") else "--explain --repro DIR"
        return f"Next: add {flags} to write a bug report for the backend's maintainers."
    return ""


def describe_fix(report: Report) -> list[str]:
    if not (fix := report.fix) or not (fix.verified or fix.changes.parts):
        return [f"No fix was found: {fix.description}"] if fix else []
    lines = [f"{'Fix' if fix.verified else 'The best fix so far, which is NOT verified'}: {fix.description}."]
    before = f"Without it: {describe_error(fix.error_before) or 'the build fails'}."
    if fix.changes.parts:
        lines += [*_scores(fix), before]
    else:
        lines.append(f"With it, the whole model matches ({describe_error(fix.error_after)}). {before}")
    if (share := fix.lowered_share) is not None:
        lines.append(
            f"{'All' if share == 1 else f'{min(share, 0.99):.0%} of the'} nodes still run in {backend_name(report)}"
            + (f", and {max(fix.fp32_share, 0.01):.0%} of them now compute in fp32." if fix.fp32_share else ".")
        )
    if fix.precise_share is not None:
        kept = "unquantized" if fix.changes.unquantized_modules else "in fp32"
        lines.append(f"{fix.precise_share:.1%} of the weights stay {kept}.")
    is_tuned = fix.changes.fp32_nodes or fix.changes.unquantized_nodes or fix.precise_share is not None
    if fix.verified and is_tuned and fix.samples_searched and not fix.samples_held_out:
        lines.append(
            f"It was tested only on the {plural(fix.samples_searched, 'sample')} that it was tuned on, which shows "
            f"little about new data. Give more samples, and --holdout {HOLDOUT}."
        )
    if fix.latency_is_steady and fix.latency_ms and fix.unfixed_latency_ms:
        lines.append(
            f"A call takes {fix.latency_ms:,.1f} ms, against {fix.unfixed_latency_ms:,.1f} ms without the fix."
        )
    if fix.code and not (fix.recipe or fix.changes.parts or report.sizes):
        lines.append("The fixed model takes only the shapes of your samples. --profile makes them dynamic.")
    if fix.saved:
        how = "that file was built" if "onnx" in report.environment else "a new process loaded it"
        lines.append(f"The fixed model is saved as {fix.saved}, and matched when {how}.")
    return lines


def _scores(fix: Fix) -> list[str]:
    searched, held_out = (plural(count, "sample") for count in (fix.samples_searched, fix.samples_held_out))
    lines = [f"On the {searched} of the search: {describe_error(fix.error_after)}."] if fix.error_after else []
    if fix.error_held_out:
        tries = (
            f" It is the last of {fix.held_out_tries} fixes that were tested there." if fix.held_out_tries > 1 else ""
        )
        lines.append(f"On the {held_out} held out: {describe_error(fix.error_held_out)}.{tries}")
    return lines


def fix_code(fix: Fix) -> list[tuple[str, str]]:
    """The code of a fix under its title: plain PyTorch if there is such, since all do the same."""
    ways = ("To apply it in your own code:", fix.recipe), ("To apply it with trt-minimize:", fix.code)
    listed = f"nodes_to_exclude = {pprint.pformat(fix.nodes_to_exclude, width=100, compact=True)}"
    return [(title, code) for title, code in ways if code][:1] + ([(_AUTOCAST, listed)] if fix.nodes_to_exclude else [])
