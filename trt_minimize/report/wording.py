"""A report as plain words and rows, which every view lays out and escapes in its own way."""

import math
import pprint
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from trt_minimize import registry
from trt_minimize.outcome import signature
from trt_minimize.report.model import Culprit, Entry, Error, Fix, Node, Report, Sizes, faults, worst_of
from trt_minimize.settings import HOLDOUT

HEADINGS = ("Nodes", "Ops", "Module, source", "Kind", "Error")
_MOST_OPS, _MOST_LINES = 6, 3
_KINDS = {
    "wrong_value": ("give", "a wrong result"),
    "build_error": ("make", "the build fail"),
    "crash": ("make", "the process crash"),
    "timeout": ("make", "the build hang"),
    "drift": ("need", "more precision"),
    "quantization": ("lose", "too much to quantization"),
}
EXACT_TIE = "chooses among values that are exactly equal"
_FAULTS = ("wrong_value", "build_error", "crash", "timeout")
_STEPS = {
    "refit": "The build goes wrong when it is refitted",
    "engine_cache": "The build goes wrong when it comes from the cache",
    "save_load": "The build goes wrong when it is saved and loaded",
    "copy": "The build goes wrong when it is copied",
    "weights": "The build does not follow a change of the weights",
    "guard": "torch.compile runs a graph that is not what the code does",
    "overwritten_output": "A later call overwrites an earlier result",
    "input": "The build misreads the layout of an input",
    "cuda_graph": "The build goes wrong under CUDA graphs",
    "runtime": "The build goes wrong under a setting of the runtime",
    "built_file": "The built file is not what the model builds to",
    "option": "A compile option makes the build go wrong",
}
_REFERENCES = {
    "function": "your own uncompiled code",
    "graph": "each graph in PyTorch, since your own code cannot safely be called twice. A missing guard would not show",
    "program": "the exported program in PyTorch",
}
_BROKEN = {
    "crash": "FAIL: the process crashes when the model is built or run.",
    "timeout": "FAIL: the model hangs when it is built or run.",
    None: "FAIL: the model cannot be built or run.",
}
_STATUSES = {
    "new": " It is new since the baseline.",
    "known": " The baseline has it too.",
    "worse": " It is worse than in the baseline.",
}
_AUTOCAST = "The same nodes in an fp32 export, for ModelOpt's AutoCast, whose own result was not tested:"
_SUSPECTS = "Suspects: these nodes fail alone, and are not known to fail in the model"
_RANKED = "Ranked modules: the error at the model's outputs when only this one is narrow"
_RULES = {
    "ties": "the order of equal values",
    "cancellation": "sums whose terms cancel",
    "tf32": "the rounding of TF32",
    "fp16_sums": "sums that are kept in fp16",
    "steps": "values on the boundary between two quantization steps",
    "parts": "the scale of each part of a concatenation",
    "predicate": "the shape of a branch's condition",
}
_MEASURES = {
    "relative_l2": "relative L2 error",
    "element": "worst element's error",
    "bias": "error in one direction",
    "bulk": "error without outliers",
    "tolerance": "error over tolerance",
    "compare_fn": "compare_fn score",
    "exact": "share of wrong elements",
    "kl": "KL divergence",
}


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
    headline: str  # what goes wrong, and where in the user's code
    code: list[str]  # the lines of source there
    details: list[str]

    @property
    def status(self) -> str:
        return _status(self.culprits[0])


def _status(culprit: Culprit) -> str:
    return "worse" if culprit.worse else culprit.status or ""


def sections(
    report: Report, grouped: Callable[[list[Culprit]], list[list[Culprit]]] = faults
) -> list[tuple[str, list[Row]]]:
    titled = (
        ("Culprits", report.culprits),
        ("Latent faults: these nodes are wrong, but the model's outputs do not show it", report.latent),
        (_RANKED if report.parts and report.ranking else _SUSPECTS, report.suspects),
        ("Fixed since the baseline", report.fixed or []),
    )
    listed = ((title, [[c] for c in culprits] if title is _RANKED else grouped(culprits)) for title, culprits in titled)
    return [(title, [_row(group, report) for group in groups]) for title, groups in listed if groups]


def _row(group: list[Culprit], report: Report) -> Row:
    first = group[0]
    if not first.nodes:
        return _step_row(group, report)
    nodes = [node for culprit in group for node in culprit.nodes]
    most = max(Counter(culprit.graph for culprit in group).values())  # graphs repeat each other's nodes
    names = _span(first.nodes) + (f"\nand {most - 1} more like it" if most > 1 else "")
    ops = list(dict.fromkeys(short_op(node.op) for node in nodes))
    marks = ["flaky" if first.flaky else "", _status(first)]
    modules = list(filter(None, map(_module, nodes)))
    places = folded(modules), folded([n.source or "" for n in nodes], wildcards=False)
    error = worst_of(group).error
    if error and first.kind == "quantization":  # the limit is for all the layers together
        error = replace(error, allowed=None)
    cells = (
        names,
        "\n".join(ops[:_MOST_OPS] + ["..."] * (len(ops) > _MOST_OPS)),
        "\n".join(filter(None, places)),
        "\n".join(filter(None, [first.kind, *marks])),
        describe_error(error, "\n"),
    )
    where = f" in {places[0]}".replace("\n", ", ") if places[0] else ""
    if "\n...\n" in places[0]:
        where = f" from {modules[0]} to {modules[-1]}"
    status = _STATUSES.get(marks[-1], "")
    headline = f"{_span(first.nodes)}{where} {_does(first, len({node.name for node in first.nodes}))}.{status}"
    if len({each.fault_in_any_graph for each in group}) > 1:
        headline = (
            f"{_span(first.nodes)} and {plural(len(group) - 1, 'other culprit')} {_does(first, 2)} alike.{status}"
        )
    if first.is_of_modules:
        subject = plural(len(nodes), "module") if len(nodes) > 1 else nodes[0].name
        headline = f"{subject} {_does(first, len(nodes))}.{status}"
        cells = (folded(modules), *cells[1:2], places[1], *cells[3:])
    if first.kind == "quantization" and first in report.culprits:
        headline = (
            f"{plural(len(group), 'layer')} must stay unquantized for the model to meet its metric.{status} "
            "The table shows what one layer costs when no other is quantized."
        )
    nodes.sort(key=lambda node: not (first.departure and node.name == first.departure.node))
    lines = list(dict.fromkeys(f"{n.source}: {n.code}" if n.code else n.source for n in nodes if n.source))
    code = lines[:_MOST_LINES] + [f"and {plural(len(lines) - _MOST_LINES, 'more line')}"] * (len(lines) > _MOST_LINES)
    return Row(group, cells, headline, code, _details(group, report))


def _step_row(group: list[Culprit], report: Report) -> Row:
    """A fault that lies in what the script did with a build, and in no node."""
    first, places = group[0], folded([each.source or "" for each in group], wildcards=False)
    status = _status(first)
    cells = "none", "", places, "\n".join(filter(None, [first.stage, status])), describe_error(first.error, "\n")
    headline = (
        f"{_STEPS.get(first.stage or '', 'The build goes wrong')}, and no node is at fault.{_STATUSES.get(status, '')}"
    )
    code = list(dict.fromkeys(f"{each.source}: {each.code}" for each in group if each.source and each.code))
    return Row(group, cells, headline, code[:_MOST_LINES], _details(group, report))


def _module(node: Node) -> str:
    return re.sub(r"\.\w+_quantizer$", "", node.module)


def _does(culprit: Culprit, count: int) -> str:
    verb, rest = ("failed", "in the baseline") if culprit.status == "fixed" else _KINDS[culprit.kind]
    if EXACT_TIE in culprit.message and culprit.status != "fixed":
        verb, rest = "break", "an exact tie in another way than PyTorch, which no precision can mend"
    several = count > 1 or culprit.status == "fixed"
    return f"{verb}{'' if several else 's'} {rest}"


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


def _patterns(texts: list[list[str]]) -> list[str]:
    """Each text is in parts. A pattern stands for every combination of its numbers, so it may have to be split."""
    columns = list(zip(*texts, strict=True))
    if math.prod(len(set(column)) for column in columns) == len(texts):
        return ["".join(map(_numbers, columns))]
    at = next(at for at, column in enumerate(columns) if len(set(column)) > 1)
    return [each for part in dict.fromkeys(columns[at]) for each in _patterns([t for t in texts if t[at] == part])]


def folded(texts: list[str], wildcards: bool = True, most: int | None = 3) -> str:
    """The distinct texts; those that differ only in a number become one, as `block.{6,7}` does."""
    groups: dict[str, list[str]] = {}
    for text in dict.fromkeys(filter(None, texts)):
        groups.setdefault(re.sub(r"\d+", "0", text) if wildcards else text, []).append(text)
    shown = [text for group in groups.values() for text in _patterns([re.split(r"(\d+)", each) for each in group])]
    return "\n".join(shown if len(shown) <= (most or len(shown)) else [shown[0], "...", shown[-1]])


def in_one_line(texts: Iterable[str]) -> str:
    """As `folded`, with none left out."""
    return folded(list(texts), most=None).replace("\n", ", ")


def modules_in_words(paths: list[str]) -> str:
    """A path that is only a number, as in a `Sequential`, would read as a count."""
    return in_one_line(f"model[{path}]" if path.isdigit() else path for path in paths)


def describe_error(error: Error | None, separator: str = ", ") -> str:
    if error is None:
        return ""
    if error.detail:
        return error.detail
    if error.metric in ("top1", "cosine") and error.value is not None:
        name = "top-1 agreement" if error.metric == "top1" else "cosine similarity"
        needs = "" if error.allowed is None else f"{separator}needs {1 - error.allowed:.6g}"
        return f"{name} {1 - error.value:.6g}{needs}"
    value = "unbounded" if error.value is None else f"{error.value:.2g}"
    limit = "" if error.allowed is None else f"{separator}limit {error.allowed:.2g}"
    return f"{_MEASURES.get(error.metric, error.metric)} {value}{limit}"


def _details(group: list[Culprit], report: Report) -> list[str]:
    first = group[0]
    lines = [first.message] if first.message else []
    if first.kind == "quantization":
        lines = [f"{_module(each.nodes[-1]) or each.nodes[-1].name}: {each.message}" for each in group if each.message]
    if made := list(dict.fromkeys(f"{each.op_type} {each.name}".strip() for each in first.onnx_nodes)):
        lines.insert(
            0,
            f"In ONNX: {', '.join(made[:_MOST_OPS])}" + f" and {len(made) - _MOST_OPS} more" * (len(made) > _MOST_OPS),
        )
    if first.kind == "drift" and not first.message and first not in report.suspects:
        lines.append("No node is wrong by itself, but the model magnifies the rounding here until the outputs miss.")
    lines += dict.fromkeys(line for repeats in faults(group) for line in _diagnosis(repeats[0]))
    if first.added_copy:
        lines.append("This is more of a known fault: the model has gained a copy of a layer that was already wrong.")
    if first.failure_rate is not None and first.nodes:
        lines.append(f"It is flaky: it failed in {first.failure_rate:.0%} of the tries.")
    if len(report.samples) > 1 and first.samples and first.kind != "quantization":
        exposing = list(dict.fromkeys(name for each in group for name in each.samples))
        lines.append(f"It shows with {'every sample' if exposing == report.samples else ', '.join(exposing)}.")
    if graphs := in_one_line(each.graph for each in group):
        lines.append(f"It is in {graphs}.")
    call = min((each.first_call or 1 for each in group), default=1)
    if call > 1 and report.calls and not report.smallest_failing_shape:
        lines.append(f"It first goes wrong in {_call(report, call)}.")
    if all(each.needs_dynamic for each in group):
        lines.append("It goes wrong only with dynamic shapes. With fixed shapes it is right.")
    if first.static_cut:
        lines.append("It was tested with fixed shapes only, since it cannot be exported alone with dynamic ones.")
    for repro in filter(None, (repeats[0].repro for repeats in faults(group))):
        shows = (
            "shows the fault when it is run by itself" if repro.verified else "did NOT show the fault when it was run"
        )
        held = [f"real data ({', '.join(repro.real_data)})"] * bool(repro.real_data)
        held += [f"copies of your files ({', '.join(repro.copied)})"] * bool(repro.copied)
        lines.append(f"The reproducer in {repro.folder} {shows}. It holds {' and '.join(held) or 'none of your data'}.")
    return lines


def _diagnosis(culprit: Culprit) -> list[str]:
    lines = []
    if it := culprit.departure:
        lines.append(
            f"{it.node} gives the {it.of} {it.got} where PyTorch gives {it.expected}, and {it.rejected_by} then fails."
        )
    if culprit.stage:
        lines.append(f"Cause: {culprit.explanation}")
    if culprit.descent and culprit.descent.result in ("primitive", "decomposed_form_is_right"):
        lines.append(culprit.descent.detail)
    if culprit.needs_options and culprit.nodes:
        lines.append(f"It needs your setting of {' and '.join(culprit.needs_options)}, and is right with the defaults.")
    return lines


def _call(report: Report, number: int) -> str:
    sample = report.calls[number - 1] if 0 < number <= len(report.calls) else "unknown"
    if sample.endswith(" (varied)"):
        return f"call {number}, whose inputs are {sample.removesuffix(' (varied)')} with other values"
    return sample if sample == f"call {number}" else f"call {number} ({sample})"


def backend_name(report: Report) -> str:
    name = str(report.environment.get("backend") or report.settings.get("backend") or "")
    if not name:
        return "the backend"
    return registry.describe(name).title or f"the {name} backend"


def verdict(report: Report) -> str:
    tolerated = report.verdict == "fail" and report.exit_code == 0
    return _verdict(report) + " Nothing is new since the baseline, so the exit code is 0." * tolerated


def _verdict(report: Report) -> str:
    if report.verdict == "inconclusive":
        return f"INCONCLUSIVE: {report.message}"
    top1 = f"top-1 agrees on {report.top1.agreeing} of {report.top1.rows}" if report.top1 else ""
    if report.error is None:
        return (
            "PASS: the outputs match PyTorch."
            if report.verdict == "pass"
            else _BROKEN.get(report.failure, _BROKEN[None])
        )
    measures = "; ".join(filter(None, [describe_error(report.error), top1]))
    reference = {"engine": "the quantized model in PyTorch", "loss": "the unquantized model", None: "PyTorch"}
    what = "task's results" if report.settings.get("task") else "outputs"
    match = f"PASS: the {what} match" if report.verdict == "pass" else f"FAIL: the {what} do not match"
    return f"{match} {reference[report.quantization]} ({measures})."


def summary(report: Report) -> list[str]:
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
            lines.append(f"The first call that goes wrong is {_call(report, report.first_call)}.")
        if report.region:
            lines.append(f"When the search stopped, it had narrowed a fault to {_span(report.region)}.")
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
    lines += (f"{_span(each.nodes)} could not be tested alone: {each.reason}" for each in shown)
    if rest := len(report.unscanned) - len(shown):
        lines.append(
            f"{plural(rest, 'more node' if shown else 'node')} could not be tested alone. The JSON report says why."
        )
    if rules := [_RULES.get(rule, rule) for rule in report.tolerance_rules]:
        lines.append(f"The comparison took into account {' and '.join(rules)}.")
    return lines + [f"Note: {note}" for note in report.notes]


def _tried(sizes: Sizes, has_swept: bool) -> str:
    span = f"be {sizes.low} or more" if sizes.high is None else f"be {sizes.low} to {sizes.high}"
    tried = ", ".join(map(str, sizes.tried))
    if sizes.high is not None and len(sizes.tried) > sizes.high - sizes.low:
        return f"Dimension {sizes.dim} of {sizes.input} may {span}, and each size was tried."
    more = "" if has_swept else " --sweep tries more."
    return f"Dimension {sizes.dim} of {sizes.input} may {span}, and was tried at {tried}.{more}"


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


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
