"""`REPORT.md`: what a maintainer of the backend needs to know of one fault."""

from pathlib import Path, PurePath

from trt_minimize.report import wording
from trt_minimize.report.markdown import escape, fenced
from trt_minimize.report.model import Culprit, Repro
from trt_minimize.verdict.evidence import Setup

_PRIVATE_STAGES = {  # their own explanations name the model's tensors
    "state": "The fault is in how a write to a buffer is kept from one call to the next.",
    "input": "The fault is in how the build handles an input that is written to or is not contiguous.",
}


def bug_report(
    setup: Setup, culprit: Culprit, repro: Repro, said: str, ops: str, workarounds: list[str], command: str
) -> str:
    """`said` is what the reproducer printed, `ops` is its code, and `workarounds` are the arguments that matter."""
    backend = PurePath(str(setup.environment.get("backend", ""))).name  # a plug-in's folder is the user's own affair
    environment = setup.environment | {"backend": backend}
    names = ", ".join(dict.fromkeys(node.op for node in culprit.nodes))
    lines = [f"# {escape(names)} fails in {escape(wording.backend_title(backend))}", "", "## The graph", ""]
    lines += [fenced(ops, "python"), "", *(f"The fault is gone when {each}.\n" for each in workarounds)]

    lines += ["## What goes wrong", "", fenced(f"$ python repro.py\n{said}" if said else culprit.message), ""]
    if not repro.verified:
        lines += ["**The script did not show the fault when it was run by itself.**", ""]
    facts = [
        "The script exits 1 while the fault is there, 0 once it is gone, and 2 if it cannot run.",
        culprit.error
        and f"In the model where it was found, the result was: {wording.describe_error(culprit.error)}. "
        "The script's own figure may differ, since its tensors are as small as can be and mostly random.",
        culprit.stage and _PRIVATE_STAGES.get(culprit.stage, culprit.explanation),
        culprit.descent and culprit.descent.detail,
        "precision" in setup.settings and f"The compiled side is cast to {setup.settings['precision']}.",
        f"Random values hid the fault, so the script needs real data from the model ({', '.join(repro.real_data)}). "
        "That is not in this folder unless its owner has put it here."
        if repro.real_data
        else "Every input and weight is a seeded random value.",
        repro.copied and f"The script needs {', '.join(repro.copied)} from its own folder.",
        repro.needs and f"That code reads {', '.join(repro.needs)}, which is not in this folder.",
    ]
    lines += [f"- {escape(fact)}" for fact in facts if isinstance(fact, str) and fact]
    if command and (Path(repro.private_folder or repro.folder) / "model.onnx").exists():
        where = "with the real data" if repro.real_data else "in this folder"
        lines += ["", "## Without PyTorch", "", f"`model.onnx` and `inputs.npz` are {where}."]
        lines += ["", fenced(command, "sh")]
    lines += ["", "## Versions", ""]
    lines += [f"- {escape(f'{key}: {value}')}" for key, value in environment.items()]
    return "\n".join(lines) + "\n"
