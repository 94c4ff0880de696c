"""Fixes of an ONNX file: one edit for each culprit, first tried on that culprit alone, and then on the whole file."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

from trt_minimize.backends.onnx.options import EXPORTER
from trt_minimize.explain.onnx.search import FileSearch
from trt_minimize.explain.onnx.stages import has_halves
from trt_minimize.fix.candidate import Candidate, Candidates
from trt_minimize.graph.onnx.assemble import UNEDITED, Edits
from trt_minimize.graph.onnx.rewrites import can_rewrite
from trt_minimize.outcome import TRIES, Status, merge_tries
from trt_minimize.report.model import Changes
from trt_minimize.report.wording import options_in_words, plural
from trt_minimize.scratch import Scratch
from trt_minimize.search.log import Suspect, nodes_of
from trt_minimize.search.planner import Planner
from trt_minimize.search.problem import NodeSet
from trt_minimize.settings import PLAIN, Variant
from trt_minimize.trial.calls import Model
from trt_minimize.trial.context import Context
from trt_minimize.trial.onnx import whole
from trt_minimize.trial.shipped import ShippedFile
from trt_minimize.trial.timing import Timed

_WIDER_PLANS, _MOST_EDGES, _MOST_NAMED = 5, 8, 4
_NONE_MATCHED = "the file did not match with any change tried."


@dataclass(frozen=True)
class _Change:
    edits: Edits = UNEDITED
    variant: Variant = PLAIN

    def __or__(self, other: "_Change") -> "_Change":
        options = dict((*self.variant.options, *other.variant.options))
        return _Change(self.edits | other.edits, Variant(tuple(options.items())))


def candidates(search: FileSearch) -> Candidates:
    """The first change for each culprit, then the second for each, and so on."""
    oracle, culprits = search.oracle, search.culprits
    faults, losses = [each for each in culprits if not each.drift], [each for each in culprits if each.drift]
    ladders, rung = [_ladder(search, each) for each in faults], list[_Change]()
    for culprit, ladder in zip(faults, ladders, strict=True):
        if (first := next(ladder, None)) is None:
            return _why_none(search, culprit)
        rung.append(first)
    if losses:
        ladders.append(_against_loss(search, nodes_of(losses)))
        if (first := next(ladders[-1], None)) is None:
            return _NONE_MATCHED
        rung.append(first)

    for count in itertools.count(1):
        change = reduce(_Change.__or__, rung)
        trial = whole.edited, oracle.folder, change.edits, change.variant
        tries = range(TRIES if any(each.outcome.rate for each in culprits) else 1)
        yield Candidate(
            changes=_changes(search, change),
            description=_describe(search, change),
            outcome=merge_tries(
                [each.result() for each in [oracle.for_fixes.submit(*trial, attempt=at) for at in tries]]
            ),
            is_applied=False,
            is_tuned=bool(losses) and any(call.held_out for call in oracle.runner.context.case.calls),
            tries=count,
            timed=Timed(oracle.runner, partial(_edited_model, folder=oracle.folder, change=change)),
            write=partial(oracle.runner.submit, *trial),
        )
        following = [next(ladder, None) for ladder in ladders]
        if not any(following):
            break
        rung = [new or old for new, old in zip(following, rung, strict=True)]
    return _NONE_MATCHED


def _ladder(search: FileSearch, culprit: Suspect) -> Iterator[_Change]:
    """The changes that fix it alone, each kind built only when it is needed. The likeliest barrier comes first."""
    last = search.oracle.pair.inner_edges(culprit.witness)[-1:]
    yield from _that_fix_it(search, culprit, _barriers(last))
    edges = _edges_to_break(search, culprit)
    yield from _that_fix_it(search, culprit, _barriers(name for name in edges if name not in last))
    yield from _that_fix_it(search, culprit, _other_changes(search, culprit, edges))


def _that_fix_it(search: FileSearch, culprit: Suspect, changes: Iterable[_Change]) -> Iterator[_Change]:
    tries = range(TRIES if culprit.outcome.rate else 1)
    answers = {
        each: [search.oracle.probe(culprit.witness, at, each.edits, each.variant) for at in tries] for each in changes
    }
    for change, its in answers.items():
        if merge_tries([each.result() for each in its]).status is Status.MATCH:
            yield change


def _edges_to_break(search: FileSearch, culprit: Suspect) -> list[str]:
    """A few values inside the culprit's cut, the last first. Of many, it follows a group that fixes it as outputs."""
    edges = search.oracle.pair.inner_edges(culprit.witness)
    while len(edges) > _MOST_EDGES:
        size = math.ceil(len(edges) / _MOST_EDGES)
        groups = [_Change(Edits(outputs=frozenset(edges[at : at + size]))) for at in range(0, len(edges), size)]
        fixing = list(_that_fix_it(search, culprit, groups))
        edges = [name for name in edges if name in fixing[-1].edits.outputs] if fixing else edges[-_MOST_EDGES:]
    return edges[::-1]


def _barriers(edges: Iterable[str]) -> list[_Change]:
    return [_Change(Edits(barriers=frozenset([name]))) for name in edges]


def _other_changes(search: FileSearch, culprit: Suspect, edges: Iterable[str]) -> Iterator[_Change]:
    """The least disturbing first. One more output changes how the engine is called, and an option how it is built."""
    pair, nodes = search.oracle.pair, culprit.nodes
    if pair.is_converted or has_halves(pair, nodes):
        yield _Change(Edits(restored=nodes))
    rewritable = [at for at in sorted(nodes) if can_rewrite(pair, at)]
    for chosen in dict.fromkeys([*(frozenset([at]) for at in rewritable), frozenset(rewritable)]) if rewritable else ():
        yield _Change(Edits(rewritten=chosen))
    yield from (_Change(Edits(outputs=frozenset([name]))) for name in edges)
    yield from _options(search, dict(search.investigation.build.traits.workarounds))


def _against_loss(search: FileSearch, nodes: NodeSet) -> Iterator[_Change]:
    """Only the whole file shows these. The plans widen by the ranking, or else toward the file's end and start."""
    pair, ranking = search.oracle.pair, search.search.evidence.ranking
    if pair.is_converted or has_halves(pair, nodes):
        nearest = sorted(search.oracle.everything, key=lambda at: min(abs(at - each) for each in nodes))
        ranked = tuple(dict.fromkeys([*sorted(nodes), *(ranking or nearest)]))
        planner = Planner([ranked[:length] for length in range(len(nodes), len(ranked) + 1)], None, _WIDER_PLANS)
        yield from (_Change(Edits(restored=frozenset(plan))) for plan in planner.plans())
    yield from _options(search, search.investigation.build.traits.rounding_workarounds)


def _options(search: FileSearch, names: Collection[str]) -> Iterator[_Change]:
    for name, value in search.investigation.build.traits.workarounds:
        if name in names and name not in EXPORTER:
            yield _Change(variant=Variant(((name, value),)))


def _why_none(search: FileSearch, culprit: Suspect) -> str:
    edges = _edges_to_break(search, culprit)
    tried = dict.fromkeys(
        _describe(search, each) for each in (*_barriers(edges), *_other_changes(search, culprit, edges))
    )
    said = f"It still fails if you {', or '.join(tried)}." if tried else "It has no other form in ONNX."
    return f"no change fixes {_named(search, culprit.nodes)}. {said}"


def _changes(search: FileSearch, change: _Change) -> Changes:
    edits = change.edits
    return Changes(
        options=dict(change.variant.options),
        onnx_restored=[node.name for node in search.names.nodes(edits.restored)],
        onnx_rewritten=[node.name for node in search.names.nodes(edits.rewritten)],
        onnx_barriers=sorted(edits.barriers),
        onnx_outputs=sorted(edits.outputs),
    )


def _describe(search: FileSearch, change: _Change) -> str:
    edits, pair, words = change.edits, search.oracle.pair, []
    unquantized = edits.restored & pair.quantized if pair.is_converted else frozenset()
    differing = frozenset().union(
        *(nodes for nodes, facts in search.facts.items() if facts.get("stage") == "built_file")
    )
    for units, text in (
        (unquantized, "leave {} unquantized"),
        (edits.restored & differing - unquantized, "write {} as in the model, in fp32"),
        (edits.restored - differing - unquantized, "keep {} in fp32"),
        (edits.rewritten, "write {} with other ops"),
    ):
        if units:
            words.append(text.format(_named(search, units)))
    if edits.barriers:
        words.append(f"pass {', '.join(sorted(edits.barriers))} through Max(x, x), which breaks a fusion")
    words += (f"make {name} one more output, which the engine's caller must bind" for name in sorted(edits.outputs))
    return ", and ".join([*words, *options_in_words(dict(change.variant.options))])


def _named(search: FileSearch, units: NodeSet) -> str:
    names = [node.name for node in search.names.nodes(units)]
    return (
        ", ".join(names)
        if len(names) <= _MOST_NAMED
        else f"{plural(len(names), 'node')} from {names[0]} to {names[-1]}"
    )


def _edited_model(context: Context, folder: Path, change: _Change) -> Model:
    scratch = Scratch(folder)
    path = whole.write(folder, change.edits, scratch.path / "model.onnx")
    model = ShippedFile(context, path, dict(change.variant.options)).model()
    return Model(lambda *args, _scratch=scratch, **kwargs: model.call(*args, **kwargs))
