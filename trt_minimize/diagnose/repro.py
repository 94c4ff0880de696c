"""A folder for each fault, with a small script that shows it and holds as little of the user's model as can be.

Every candidate is judged by running its script, so what is written is what was tested.
"""

import itertools
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trt_minimize.backends.base import Snippet
from trt_minimize.backends.generic import import_lines
from trt_minimize.diagnose.faults import Case, Fault
from trt_minimize.diagnose.script import Script, Specimen
from trt_minimize.executor.health import failure, tally
from trt_minimize.graph.ir import Graph, execute
from trt_minimize.graph.shapes import resized
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report import wording
from trt_minimize.report.markdown import escape, fenced
from trt_minimize.report.model import Repro
from trt_minimize.search.problem import NodeSet
from trt_minimize.trial.context import Context

_SEEDS = 3
_MOST_ALONE = 16  # tensors that are tried one by one when they cannot all be random
_FLAKY_RUNS = 20
_START_SECONDS = 120  # for a new process to import its libraries


def write_reproducers(case: Case, root: Path) -> None:
    with ExitStack() as stack:
        running = []
        for number, fault in enumerate(case.faults(), 1):
            script, specimen = _smallest(case, fault)
            ops = dict.fromkeys(re.split("[.:]", node.op)[1] for node in fault.culprits[0].nodes)
            try:
                path = script.write(specimen, _new_folder(root, f"{number:02}-{'-'.join(list(ops)[:2])}"))
            except OSError as error:
                case.report.notes.append(f"A reproducer could not be written: {error}")
                continue
            pipes: dict[str, Any] = {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.DEVNULL,
            }
            process = stack.enter_context(subprocess.Popen([sys.executable, str(path)], errors="replace", **pipes))
            stack.callback(process.kill)
            running.append((fault, specimen, path.parent, process))
        for fault, specimen, folder, process in running:
            said = ""
            with suppress(subprocess.TimeoutExpired):
                said = process.communicate(timeout=case.settings.timeout + _START_SECONDS)[0]
            said = said[said.find("FAULT: ") :] if "FAULT: " in said else ""
            repro = Repro(str(folder), process.returncode == 1 and bool(said), list(specimen.real))
            (folder / "REPORT.md").write_text(_bug_report(case, fault, repro, said), encoding="utf-8")
            repro.size_bytes = sum(file.stat().st_size for file in folder.iterdir())
            for culprit in fault.culprits:
                culprit.repro = repro


def _new_folder(root: Path, name: str) -> Path:
    """An earlier reproducer may have been edited, so none is overwritten."""
    root.mkdir(parents=True, exist_ok=True)
    for copy in itertools.count(1):
        with suppress(FileExistsError):
            (folder := root / (name if copy == 1 else f"{name}.{copy}")).mkdir()
            break
    return folder


def _smallest(case: Case, fault: Fault) -> tuple[Script, Specimen]:
    # Drift may show only at the model's outputs.
    for nodes in (fault.first.witness, None) if fault.first.drift else (fault.first.witness,):
        script, specimen = _specimen(case, fault, nodes)
        if script.status is Status.TIMEOUT:  # each try would cost the whole time limit
            break
        shrinker = _Shrinker(case, script, specimen)
        if shrinker.symptom:
            return script, shrinker.anonymous(shrinker.small(specimen))
    return script, specimen


def _specimen(case: Case, fault: Fault, nodes: NodeSet | None) -> tuple[Script, Specimen]:
    context, program, culprit = case.trials.context, case.program, fault.culprits[0]
    cut = context.cut(None if nodes is None else case.trials.names(nodes))
    typed, read = context.plan.apply(cut), program.reader(fault.sample)
    numbers = {name: read(name).item() for name in cut.graph.inputs if program.values[name].number}
    graph, lowered = (each.with_literals(numbers) for each in (cut.graph, typed.graph))
    tensors = {name: read(name).cpu() for name in (*graph.inputs, *graph.constants)}
    dynamic = {name: program.values[name].dynamic for name in graph.inputs if culprit.needs_dynamic}

    snippet: Snippet = case.trials.submit(_snippet, bool(dynamic)).result()
    imports = [line for spec in case.settings.imports for line in import_lines(spec)]
    rules = context.plan.rules(cut, case.settings, case.traits.rounding)
    script = Script(
        snippet=replace(snippet, imports=(*imports, *snippet.imports)),
        device=program.device,
        rule=max(rules.values(), key=lambda rule: rule.allowance),
        status=fault.first.outcome.status,
        timeout=case.settings.timeout,
        runs=_FLAKY_RUNS if culprit.flaky else 1,
    )
    return script, Specimen(graph, lowered, typed.edges, tensors, dynamic)


class _Shrinker:
    """Accepts a candidate only if its script shows the same symptom as the first specimen's."""

    def __init__(self, case: Case, script: Script, specimen: Specimen) -> None:
        self._trials, self._script = case.trials, script
        self.symptom = next(self._symptoms([specimen]))

    def small(self, specimen: Specimen) -> Specimen:
        """Shrink each size wherever it occurs, so that dimensions which must agree still do."""
        shapes = [(name, tensor.shape) for name, tensor in specimen.tensors.items()]
        dynamic = {shape[dim] for name, shape in shapes for dim in specimen.dynamic.get(name, ())}
        for size in sorted({size for _, shape in shapes for size in shape} - dynamic, reverse=True):
            targets = sorted(target for target in {2, size // 8, size // 2} if 2 <= target < size)
            candidates = [_resized(specimen, size, target) for target in targets]
            specimen = self._first([each for each in candidates if _runs(each)]) or specimen
        return specimen

    def anonymous(self, specimen: Specimen) -> Specimen:
        def with_random(names: Sequence[str]) -> Specimen | None:
            more = replace(specimen, random=specimen.random.union(names))
            return self._first([replace(more, seed=seed) for seed in range(_SEEDS)])

        largest = sorted(specimen.tensors, key=lambda name: -specimen.tensors[name].nbytes)
        if everything := with_random(largest):
            return everything
        for name in largest[:_MOST_ALONE] if len(largest) > 1 else ():
            specimen = with_random([name]) or specimen
        return specimen

    def _first(self, candidates: Sequence[Specimen]) -> Specimen | None:
        pairs = zip(candidates, self._symptoms(candidates), strict=True)
        return next((candidate for candidate, symptom in pairs if symptom == self.symptom), None)

    def _symptoms(self, candidates: Sequence[Specimen]) -> Iterator[str | None]:
        paths = [
            self._script.write(each, Path(tempfile.mkdtemp(dir=self._trials.program.folder))) for each in candidates
        ]
        answers = [self._trials.submit(_run_script, path) for path in paths]
        try:
            for answer in answers:
                result = answer.result()
                yield (result.status.value if result.status.failed else None) if isinstance(result, Outcome) else result
        finally:
            for answer in answers:
                answer.cancel()


def _resized(specimen: Specimen, old: int, new: int) -> Specimen:
    def in_shapes(argument: Any) -> Any:
        return [new if type(n) is int and n == old else n for n in argument] if isinstance(argument, list) else argument

    def graph(original: Graph) -> Graph:
        return replace(original, nodes=tuple(replace(n, args=tuple(map(in_shapes, n.args))) for n in original.nodes))

    tensors = {name: resized(tensor, in_shapes(list(tensor.shape))) for name, tensor in specimen.tensors.items()}
    return replace(specimen, graph=graph(specimen.graph), lowered=graph(specimen.lowered), tensors=tensors)


def _runs(specimen: Specimen) -> bool:
    """Whether PyTorch takes it. Tried on the CPU, where an index out of range is only an exception."""
    cpu = torch.device("cpu")
    nodes = [node.mapped(lambda leaf: cpu if isinstance(leaf, torch.device) else leaf) for node in specimen.graph.nodes]
    try:
        list(execute(nodes, specimen.tensors.__getitem__))
    except Exception:
        return False
    return True


def _snippet(context: Context, dynamic: bool) -> Snippet | None:
    return context.backend.snippet(context.settings.cuda_graphs, dynamic)


def _run_script(_: Context, path: Path) -> str | None:
    """In a worker: what the script finds, less the numbers, which change as it shrinks."""
    tally.builds += 1
    try:
        with torch.random.fork_rng(devices=[]):
            said = runpy.run_path(str(path))["check"]()
    except Exception as error:
        failure(error)
        return None
    if said:
        failure(RuntimeError(said))  # notes a spoiled CUDA context
    return said and ("wrong values" if said.startswith("wrong values") else re.sub(r"[\d\W_]+", " ", said)[:40])


def _bug_report(case: Case, fault: Fault, repro: Repro, said: str) -> str:
    culprit = fault.culprits[0]
    ops = ", ".join(dict.fromkeys(node.op for node in culprit.nodes))
    data = "Every input and weight is a seeded random value."
    if repro.real_data:
        data = f"`data.pt` holds real data from the model ({', '.join(repro.real_data)}): random values hid the fault."
    facts = [
        f"Kind: {culprit.kind}",
        culprit.error and f"Error in the full model's node: {wording.describe_error(culprit.error)}",
        culprit.message and f"Message: {culprit.message}",
        culprit.stage and f"Stage: {culprit.stage}. {culprit.explanation}",
        culprit.descent and f"Inside the op: {culprit.descent.detail}",
        case.settings.precision and f"Precision: {case.settings.precision}",
    ]
    lines = [f"# {escape(ops)} fails in {escape(wording.backend_name(case.report))}", ""]
    lines += [f"- {escape(fact)}" for fact in facts if fact]
    lines += ["", "## To reproduce", "", fenced(f"$ python repro.py\n{said}"), ""]
    if not repro.verified:
        lines += ["**The script did not fail when it was run in a new process.**", ""]
    lines += [f"It exits 1 while the fault is there and 0 once it is gone. {data}", "", "## Versions", ""]
    lines += [f"- {escape(f'{key}: {value}')}" for key, value in case.report.environment.items()]
    return "\n".join(lines) + "\n"
