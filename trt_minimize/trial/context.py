"""What a worker holds of one hunt, and the steps that all trials share."""

import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import nn

from trt_minimize.backends.base import Backend
from trt_minimize.backends.one_op import OrderingOps
from trt_minimize.compare import Rule, lowest
from trt_minimize.errors import InputError, InvalidTrial
from trt_minimize.executor.reply import failure
from trt_minimize.frontend.case import Case
from trt_minimize.frontend.prepare import labelled_outputs
from trt_minimize.frontend.saved_graph import Pickler
from trt_minimize.graph import cuts
from trt_minimize.graph.capture import DTYPES
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import Graph, Node, resolve
from trt_minimize.graph.precision import Dtypes
from trt_minimize.graph.program import Call, Program, Reader
from trt_minimize.judge.hooks import Hooks
from trt_minimize.judge.judge import Criteria, as_expected, judge
from trt_minimize.judge.metrics import Returned
from trt_minimize.judge.recorded import CutReference, Recording, run_cut
from trt_minimize.judge.reference import Values
from trt_minimize.outcome import Gap, Outcome, Status
from trt_minimize.runtime.engine import Engine, Lowering
from trt_minimize.settings import PLAIN, Settings, Variant
from trt_minimize.store.log import digest
from trt_minimize.trial.smoke_build import backend_for


class Failed(Exception):
    """The lowered side failed, as against our own code."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True, eq=False)
class Context:
    """It pickles as a path, and each worker reads it from there once."""

    case: Case
    settings: Settings
    hooks: Hooks
    functional: Program | None  # the graph by which results are judged, if it agrees with the user's model
    searched: Program | None  # the graph that the trials cut
    is_whole_model: bool = True  # that graph takes the case's arguments, and is no part or decomposition of it

    def __reduce__(self) -> tuple[Callable[[Path], "Context"], tuple[Path]]:
        return _load, (self._saved,)

    @cached_property
    def _saved(self) -> Path:
        path = self.case.folder / f"context-{uuid4().hex}.pickle"
        with path.open("wb") as file:
            Pickler(file).dump([getattr(self, each.name) for each in fields(self)])
        return path

    @cached_property
    def digest(self) -> str:
        """Of the graph, the calls and the settings that change a trial's outcome."""
        graph = self.searched.graph if self.searched else None
        nodes = [(node.name, node.op, repr((node.args, node.kwargs))) for node in graph.nodes] if graph else []
        focus = (self.searched.cut_calls, self.searched.spared) if self.searched else ()
        return digest([nodes, self.case.calls, self.case.variant, focus, self.settings.for_trials()])

    @property
    def program(self) -> Program:
        assert self.searched
        return self.searched

    @property
    def builds_our_graph(self) -> bool:
        """Whether the verdict comes from a graph of ours, as it does for a plug-in or for an export under a cast."""
        return self.case.saved.program is None and not self.case.saved.has_module

    @cached_property
    def backend(self) -> Backend:
        backend = backend_for(self.settings, self.hooks)
        for op in self.searched.graph.ops() if self.searched else ():
            try:
                resolve(op)
            except AttributeError:
                raise InputError(
                    f"the workers do not know the op {op}.\nName the module that defines it with --import."
                ) from None
        return backend

    @cached_property
    def lowering(self) -> Lowering:
        return Lowering(self.program, self.backend, self.settings.cuda_graphs)

    @cached_property
    def recording(self) -> Recording:
        assert self.functional
        dtypes = self.lowering.plan if self.functional is self.searched else Dtypes(self.functional)
        return Recording(
            self.functional,
            dtypes,
            self.settings,
            self.case.floor or self.backend.traits.rounding,
            self.hooks.reference,
        )

    @cached_property
    def criteria(self) -> Criteria:
        return Criteria(
            metrics=self.settings.metrics,
            compare_fn=self.hooks.compare,
            excuses=self.backend.traits.rules,
            run_alone=OrderingOps(lambda: self.backend),
            low_dtypes=tuple(filter(None, self._low_dtypes)),
            returns_to_python=self.case.part,
        )

    @cached_property
    def finer(self) -> list[tuple["Context", list[str]]]:
        """The labels of the results that a shipped file's lowest precision does not reach, and what judges them."""
        if self.settings.metrics or self.hooks.compare:
            return []
        cases = ((replace(self.case, floor=floor, finer={}), labels) for floor, labels in self.case.finer.items())
        return [(replace(self, case=case), labels) for case, labels in cases]

    @cached_property
    def given_model(self) -> nn.Module:
        """With its quantizers on, and with no cast. Nothing may change it."""
        return self.case.saved.load_module()

    @cached_property
    def reference_model(self) -> nn.Module:
        """For a model without a state, one copy serves every call."""
        return self.case.load_reference()

    def gaps(self, cut: Cut, call: Call, got: Values) -> dict[str, Gap]:
        """The judge's gaps for those of a cut's outputs that are in `got`, by their names.

        Metrics and a `compare_fn` are given all the model's outputs, with the reference's in place of missing ones.
        """
        recording, criteria = self.recording, self.criteria
        if not (cut.whole and (criteria.metrics or criteria.compare_fn)):
            reference = recording.reference(cut, call, got)
            return judge(reference, {name: got[name] for name in reference.results}, criteria, call.varied)
        names = labelled_outputs(recording.program)
        names = {
            label: name for label, name in names.items() if label.removeprefix("input ") not in recording.program.state
        }
        reference = CutReference(recording, cut, call, names)
        labelled = {label: got.get(name, reference.results[label]) for label, name in names.items()}
        return judge(reference, labelled, criteria, call.varied, Returned(self.case.returned(call)[0]))

    @cached_property
    def judged(self) -> list[str]:
        """The outputs of the functional graph that the verdict depends on."""
        return [name for name in self.program.graph.outputs if self.builds_our_graph or name in self.program.shown]

    @cached_property
    def rule(self) -> Rule:
        """For a result of the whole model of which nothing more is known."""
        return Rule(lowest(self.case.rounding, *self._low_dtypes), rtol=self.settings.rtol, atol=self.settings.atol)

    def widened(self, got: Values, expected: Values) -> dict[str, Any]:
        """The results that are `expected`. The lowered side may give a float in its own precision."""
        pairs = ((label, got[label], x) for label, x in expected.items())
        return {label: as_expected(value, wanted, self.criteria) for label, value, wanted in pairs}

    @property
    def _low_dtypes(self) -> tuple[torch.dtype | None, ...]:
        return DTYPES.get(self.settings.precision or ""), self.backend.traits.rounding, self.case.floor

    def cut(self, names: Collection[str] | None, also: Collection[str] = ()) -> Cut:
        return cuts.whole(self.program) if names is None else cuts.cut(self.program, names, also)

    def engine(self, cut: Cut, variant: Variant = PLAIN) -> Engine:
        return Engine(self.lowering, cut, variant)

    @contextmanager
    def lowered_side(self) -> Iterator[None]:
        """Turns what the backend raises into `Failed`. It waits for the GPU, so that an error surfaces here."""
        try:
            with torch.no_grad():
                yield
            self._synchronize()
        except InvalidTrial as error:
            raise Failed(Outcome(Status.UNKNOWN, message=str(error))) from error
        except (Exception, SystemExit) as error:
            raise Failed(failure(error)) from error

    def run(self, engine: Engine, read: Reader) -> Values:
        inputs = {name: tensor.clone() for name, tensor in engine.inputs(read).items()}
        with self.lowered_side():
            return engine(inputs)

    def carry_on(self, nodes: Sequence[Node], outputs: Sequence[str], read: Reader) -> Values:
        """Run nodes in PyTorch on values that the backend gave. If they raise, those values were wrong."""
        try:
            got = run_cut(self.program, Cut(Graph((), (), tuple(nodes), tuple(outputs))), read)
            self._synchronize()
        except Exception as error:
            detail = f"PyTorch cannot go on from the lowered values: {failure(error).message}"
            raise Failed(Outcome(Status.MISMATCH, Gap(False, "type", detail=detail))) from error
        return got

    def _synchronize(self) -> None:
        if self.case.device.type == "cuda":
            torch.cuda.synchronize(self.case.device)


@lru_cache(maxsize=3)
def _load(path: Path) -> Context:
    return Context(*pickle.loads(path.read_bytes()))
