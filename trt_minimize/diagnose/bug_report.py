"""`REPORT.md`: what a maintainer of the backend needs to know of one fault."""

from trt_minimize.report import wording
from trt_minimize.report.markdown import escape, fenced
from trt_minimize.report.model import Culprit, Report, Repro


def bug_report(report: Report, culprit: Culprit, repro: Repro, said: str) -> str:
    """`said` is what the reproducer printed."""
    ops = ", ".join(dict.fromkeys(node.op for node in culprit.nodes))
    data = "Every input and weight is a seeded random value."
    if repro.real_data:
        data = f"`data.pt` holds real data from the model ({', '.join(repro.real_data)}): random values hid the fault."
    private = culprit.stage in ("state", "input")  # their explanations name the model's own tensors
    facts = [
        f"Kind: {culprit.kind}",
        culprit.error and f"Error in the full model's node: {wording.describe_error(culprit.error)}",
        culprit.message and not private and f"Message: {culprit.message}",
        culprit.stage and f"Stage: {culprit.stage}. {'' if private else culprit.explanation}",
        culprit.descent and f"Inside the op: {culprit.descent.detail}",
        "precision" in report.settings and f"Precision: {report.settings['precision']}",
    ]
    lines = [f"# {escape(ops)} fails in {escape(wording.backend_name(report))}", ""]
    lines += [f"- {escape(fact)}" for fact in facts if fact]
    lines += ["", "## To reproduce", "", fenced(f"$ python repro.py\n{said}"), ""]
    if not repro.verified:
        lines += ["**The script did not fail when it was run in a new process.**", ""]
    lines += [f"It exits 1 while the fault is there and 0 once it is gone. {data}", "", "## Versions", ""]
    lines += [f"- {escape(f'{key}: {value}')}" for key, value in report.environment.items()]
    return "\n".join(lines) + "\n"
