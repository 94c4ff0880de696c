"""A folder for each fault, with a small script that shows it and holds as little of the user's model as can be.

Every candidate is judged by running its script, so what is written is what was tested.
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trt_minimize.backends.base import Snippet
from trt_minimize.backends.generic import import_line
from trt_minimize.compare import Rule
from trt_minimize.diagnose.bug_report import bug_report
from trt_minimize.diagnose.faults import Facts, Fault, Inquiry
from trt_minimize.diagnose.reduced_case import ReducedCase, take_case
from trt_minimize.diagnose.script import Script, describe_ops
from trt_minimize.diagnose.symptom import fault_in, is_like, symptom_of
from trt_minimize.executor.reply import counters, failure
from trt_minimize.frontend.reads import files_read
from trt_minimize.frontend.sources import backend_sources, code_files
from trt_minimize.graph.program import Call
from trt_minimize.judge.excuses import widened_rules
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.files import new_folder, private_folder
from trt_minimize.report.model import Culprit, Repro, worst_of
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import Settings
from trt_minimize.torch_private import PRELOADED
from trt_minimize.trial.context import Context
from trt_minimize.verdict.evidence import Setup

_SEEDS, _MOST_ARGUMENTS = 3, 6
_MOST_ALONE = 16  # tensors that are tried one by one when they cannot all be random
_CALLS, _FLAKY_CALLS = 4, 20
_START_SECONDS = 120  # for a new process to import its libraries


@dataclass(frozen=True)
class Written:
    fault: Fault
    repro: Repro
    said: str  # what the script printed in a new process
    ops: str  # its code
    workarounds: list[str]  # each is a change to one argument with which the fault is gone
    command: str  # of `Snippet`


@dataclass(frozen=True)
class _Draft:
    """A reproducer in a scratch folder, where a new process is running it."""

    written: Written
    symptom: str | None
    process: "subprocess.Popen[str]"
    links: list[Path]  # to the data files that the user's code reads


def write_reproducers(inquiry: Inquiry) -> tuple[list[Written], list[str]]:
    """Each fault's script, and notes on those that could not be written."""
    assert inquiry.settings.repro
    faults, written, notes = inquiry.faults(), list[Written](), list[str]()
    if any(fault.entry.kind == "quantization" for fault in faults):
        return [], ["No reproducer was written, since the loss from quantization is no fault of the backend."]
    with ExitStack() as stack:
        drafts = [_start_draft(inquiry, fault, stack) for fault in faults]
        for number, draft in enumerate(drafts, 1):
            result, last_line = _tested(draft, inquiry.settings.timeout + _START_SECONDS)
            ops = dict.fromkeys([*re.split("[.:]", node.op), node.op][1] for node in result.fault.entry.nodes)
            try:
                folder = new_folder(inquiry.settings.repro, f"{number:02}-{'-'.join(list(ops)[:2])}")
                written.append(replace(result, repro=_publish(result.repro, draft.links, folder)))
            except OSError as error:
                notes.append(f"A reproducer could not be written: {error}")
                continue
            if not result.repro.verified:
                notes.append(f"The reproducer in {folder} ended with: {last_line}")
    return written, notes


def _start_draft(inquiry: Inquiry, fault: Fault, stack: ExitStack) -> _Draft:
    process = stack.enter_context(_new_process(inquiry.settings))
    stack.callback(process.kill)
    script, reduced, symptom, workarounds = _smallest(inquiry, fault)
    scratch = fault.oracle.runner.pool.folder
    folder, sources = Path(tempfile.mkdtemp(dir=scratch)), backend_sources(inquiry.settings)
    for source in sources:
        for file in code_files(source):
            shutil.copyfile(file, _place(folder, file.relative_to(source.parent)))
    needed, links = [file for file in files_read(scratch) if file.is_file()], []
    for file in needed:
        for place in _relative_places(file, sources):
            if not (link := _place(folder, place)).exists():
                link.symlink_to(file.resolve())
                links.append(link)
    print(json.dumps(str(script.write(reduced, folder))), file=process.stdin, flush=True)
    copied, needs = [source.name for source in sources], list(dict.fromkeys(file.name for file in needed))
    repro = Repro(str(folder), False, list(reduced.real), copied=copied, needs=needs)
    return _Draft(
        Written(fault, repro, "", describe_ops(reduced), workarounds, script.snippet.command), symptom, process, links
    )


def _relative_places(file: Path, sources: Sequence[Path]) -> list[Path]:
    """Where a copy of the user's code would look for `file`, from the folder of the script."""
    places = [file.relative_to(source.parent) for source in sources if file.is_relative_to(source.parent)]
    return [place for place in places or [file] if not place.is_absolute() and ".." not in place.parts]


def _place(folder: Path, relative: Path) -> Path:
    (folder / relative).parent.mkdir(parents=True, exist_ok=True)
    return folder / relative


def _tested(draft: _Draft, timeout: float) -> tuple[Written, str]:
    """The draft with the result of its run, and the last line that it printed."""
    out, err = "", "It did not end in time."
    with suppress(subprocess.TimeoutExpired):
        out, err = draft.process.communicate(timeout=timeout)
    written, said = draft.written, fault_in(out)
    if draft.process.returncode == 1 and said and is_like(draft.symptom, written.fault.first.outcome.status, said):
        written = replace(written, said=said, repro=replace(written.repro, verified=True))
    return written, (out or err).strip().rpartition("\n")[2]


def _publish(repro: Repro, links: Sequence[Path], folder: Path) -> Repro:
    """Copy a draft to `folder`, without the user's data files, and its real tensors to the folder beside that."""
    for link in links:
        link.unlink()
    shutil.copytree(repro.folder, folder, dirs_exist_ok=True)
    shutil.copymode(folder.parent, folder)  # a scratch folder is for its owner alone
    if not repro.real_data:
        return replace(repro, folder=str(folder))
    shutil.copytree(private_folder(Path(repro.folder)), private_folder(folder))
    return replace(repro, folder=str(folder), private_folder=str(private_folder(folder)))


def write_bug_reports(culprits: Sequence[Culprit], setup: Setup, written: Sequence[Written]) -> Facts:
    """The `culprits` have all that the other steps found."""
    facts: Facts = {}
    for each in written:
        folder, culprit = Path(each.repro.folder), worst_of([culprits[at] for at in each.fault.indices])
        (folder / "REPORT.md").write_text(
            bug_report(setup, culprit, each.repro, each.said, each.ops, each.workarounds, each.command),
            encoding="utf-8",
        )
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        facts |= each.fault.facts(repro=replace(each.repro, size_bytes=size))
    return facts


def _new_process(settings: Settings) -> "subprocess.Popen[str]":
    """It imports the libraries while the script shrinks, and then runs the script whose path it is sent."""
    libraries = ", ".join(filter(None, [*PRELOADED, settings.compiler.library]))
    code = f"""import json, os, runpy, sys, {libraries}
sys.path[:] = map(os.path.abspath, sys.path)
sys.path[0] = os.path.dirname(path := os.path.abspath(json.loads(input())))
os.chdir(sys.path[0])
runpy.run_path(path, run_name="__main__")"""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-B", "-c", code], errors="replace", **pipes)


def _smallest(inquiry: Inquiry, fault: Fault) -> tuple[Script, ReducedCase, str | None, list[str]]:
    """Drift, and a fault in the original graph, may show only at the whole model's outputs."""
    may_need_all = fault.first.drift or fault.oracle.program.original
    for nodes in (fault.first.witness, None) if may_need_all else (fault.first.witness,):
        script, reduced = _first_draft(inquiry, fault, nodes)
        if script.status is Status.TIMEOUT:  # each try would cost the whole time limit
            break
        shrinker = _Shrinker(fault, script, reduced)
        if shrinker.symptom:
            workarounds = shrinker.start_workarounds(small := shrinker.small(reduced))
            return script, shrinker.anonymous(small), shrinker.symptom, list(workarounds)
    return script, reduced, None, []


def _first_draft(inquiry: Inquiry, fault: Fault, nodes: NodeSet | None) -> tuple[Script, ReducedCase]:
    oracle = fault.oracle
    names = None if nodes is None else oracle.names(nodes)
    reduced = take_case(oracle.context, names, fault.call, bool(fault.entry.needs_dynamic), inquiry.traits)
    snippet, rules = oracle.submit(_ingredients, names, fault.call, bool(reduced.dynamic)).result()
    imports = [line for spec in inquiry.settings.imports for line in ("import importlib", import_line(spec))]
    script = Script(
        snippet=replace(snippet, imports=(*imports, *snippet.imports)),
        device=oracle.program.device,
        rules=rules,
        status=fault.first.outcome.status,
        timeout=inquiry.settings.timeout,
        calls=_FLAKY_CALLS if fault.entry.flaky else _CALLS,
    )
    return script, reduced


class _Shrinker:
    """Accepts a candidate only if its script shows the same symptom as the first case's."""

    def __init__(self, fault: Fault, script: Script, reduced: ReducedCase) -> None:
        self._oracle, self._script = fault.oracle, script
        self.symptom = next(self._symptoms([reduced]))

    def small(self, reduced: ReducedCase) -> ReducedCase:
        """Shrink each size wherever it occurs, so that dimensions which must agree still do."""
        if reduced.views:
            return reduced
        shapes = [(name, tensor.shape) for name, tensor in reduced.tensors.items()]
        dynamic = {shape[dim] for name, shape in shapes for dim in reduced.dynamic.get(name, ())}
        for size in sorted({size for _, shape in shapes for size in shape} - dynamic, reverse=True):
            targets = sorted(target for target in {2, size // 8, size // 2} if 2 <= target < size)
            candidates = [reduced.resized(size, target) for target in targets]
            reduced = self._first([each for each in candidates if each.runs()]) or reduced
        return reduced

    def anonymous(self, reduced: ReducedCase) -> ReducedCase:
        def with_random(names: Sequence[str]) -> ReducedCase | None:
            more = replace(reduced, random=reduced.random.union(names))
            return self._first([replace(more, seed=seed) for seed in range(_SEEDS)])

        largest = sorted(reduced.tensors, key=lambda name: -reduced.tensors[name].nbytes)
        if everything := with_random(largest):
            return everything
        for name in largest[:_MOST_ALONE] if len(largest) > 1 else ():
            reduced = with_random([name]) or reduced
        return reduced

    def start_workarounds(self, reduced: ReducedCase) -> Iterator[str]:
        """The arguments that matter. Their builds start now, and are waited for when the result is read."""
        changed = [pair for pair in reduced.with_defaults().items() if pair[1].runs()][:_MOST_ARGUMENTS]
        answers = self._start([each for _, each in changed])
        return (words for (words, _), answer in zip(changed, answers, strict=True) if answer.result() == "")

    def _start(self, candidates: Sequence[ReducedCase]) -> list[Future[Any]]:
        folders = (Path(tempfile.mkdtemp(dir=self._oracle.program.folder)) for _ in candidates)
        return [self._oracle.submit(_run_script, path) for path in map(self._script.write, candidates, folders)]

    def _first(self, candidates: Sequence[ReducedCase]) -> ReducedCase | None:
        pairs = zip(candidates, self._symptoms(candidates), strict=True)
        return next((candidate for candidate, symptom in pairs if symptom == self.symptom), None)

    def _symptoms(self, candidates: Sequence[ReducedCase]) -> Iterator[str | None]:
        answers = self._start(candidates)
        try:
            for answer in answers:
                result = answer.result()
                yield (result.status.value if result.status.failed else None) if isinstance(result, Outcome) else result
        finally:
            for answer in answers:
                answer.cancel()


def _ingredients(
    context: Context, nodes: frozenset[str] | None, call: Call, dynamic: bool
) -> tuple[Snippet | None, list[Rule]]:
    """The backend's code for a script, and the rule for each output of the cut, as the hunt would judge it."""
    cut, settings = context.cut(nodes), context.settings
    rules = context.lowering.plan.rules(cut, settings, context.backend.traits.rounding)
    if not context.program.original:
        rules = widened_rules(context.recording.reference(cut, call, cut.graph.outputs), context.backend.traits.rules)
    return context.backend.snippet(settings.cuda_graphs, dynamic), [rules[name] for name in cut.graph.outputs]


def _run_script(context: Context, path: Path) -> str | None:
    """Gives the signature of what the script finds, which does not change as it shrinks; "" if the fault is gone."""
    counters.builds += 1
    try:
        with torch.random.fork_rng(devices=[]):
            said = runpy.run_path(str(path))["check"]()
    except Exception as error:
        failure(error)
        return None
    if said:
        failure(RuntimeError(said))  # notes a corrupted CUDA context
    return symptom_of(said or "")
