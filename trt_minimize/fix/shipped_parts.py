"""The fix of files that stand for modules: each file's own fix, verified together on the task."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from trt_minimize.explain.investigation import Investigation
from trt_minimize.fix.candidate import Candidate, Candidates
from trt_minimize.frontend.formats import is_onnx
from trt_minimize.graph.onnx.assemble import copy_file
from trt_minimize.outcome import Outcome
from trt_minimize.report.model import Changes
from trt_minimize.scratch import Scratch
from trt_minimize.trial.shipped_parts import files_for, shipped_parts


def candidates(investigation: Investigation, fixes: Mapping[str, Candidate | None]) -> Candidates:
    """`fixes` has that of each file at fault, by its path."""
    if not all(is_onnx(path) for _, path in investigation.target.shipped_parts):
        return "only ONNX files can be changed."
    edits = {name: each for name, each in fixes.items() if each and each.write}
    if unfixed := sorted(fixes.keys() - edits.keys()):
        return f"no change fixes {', '.join(unfixed)}."

    changes = Changes()
    for own in (each.changes for each in edits.values()):
        changes.options |= own.options
        changes.onnx_restored += own.onnx_restored
        changes.onnx_rewritten += own.onnx_rewritten
        changes.onnx_barriers += own.onnx_barriers
        changes.onnx_outputs += own.onnx_outputs
    write = partial(write_files, investigation, edits, changes)
    with Scratch(investigation.build.case.folder) as folder:
        outcome = write(folder / "model.onnx").result()
    description = "; ".join(f"in {name}, {each.description}" for name, each in edits.items())
    yield Candidate(changes, description, outcome, is_applied=False, write=write)
    return "each file matches with its own fix, but the results of the task still do not."


def write_files(
    investigation: Investigation, edits: Mapping[str, Candidate], changes: Changes, path: Path
) -> Future[Outcome]:
    """Write each file beside `path`, with its edit if it has one, and run the task with them."""
    given = dict(investigation.target.shipped_parts)
    files = files_for(given, path)
    for part, file in files:
        if (edit := edits.get(str(given[part]))) and edit.write:
            edit.write(file).result()
        else:
            copy_file(given[part], file)
    return investigation.build.runner.submit(shipped_parts, files, tuple(changes.options.items()))
