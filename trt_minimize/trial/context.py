"""What a worker holds of one hunt, and the steps that all trials share."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from trt_minimize.backends.base import Backend, InvalidCut
from trt_minimize.errors import InputError
from trt_minimize.executor.health import failure
from trt_minimize.graph import cuts
from trt_minimize.graph.cuts import Cut
from trt_minimize.graph.ir import Graph, Node, preferring, resolve
from trt_minimize.graph.precision import Plan
from trt_minimize.graph.program import Program, Reader
from trt_minimize.hooks import Hooks
from trt_minimize.judge.judge import Judge, Values
from trt_minimize.outcome import Gap, Outcome, Status
from trt_minimize.runtime.engine import Engine
from trt_minimize.settings import PLAIN, Settings, Variant
from trt_minimize.trial.canary import backend_for

_RUNS = 5  # of each engine on each sample, to catch a result that does not repeat
_KEPT_BYTES = 2**28  # kept engines may hold this much in constants, or one model's worth


class Failed(Exception):
    """The lowered side failed, as against our own code."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@contextmanager
def lowered_side() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except InvalidCut as error:
        raise Failed(Outcome(Status.UNKNOWN, message=str(error))) from error
    except (Exception, SystemExit) as error:
        raise Failed(failure(error)) from error


class Context:
    """One hunt's program and backend. It pickles as a path, and each worker reads it from there once."""

    def __init__(self, program: Program, settings: Settings, hooks: Hooks) -> None:
        self.program, self.settings, self.hooks = program, settings, hooks
        self._kept: OrderedDict[Hashable, Engine] = OrderedDict()

    def __reduce__(self) -> tuple[Callable[[Path], "Context"], tuple[Path]]:
        return _load, (self._saved,)

    @cached_property
    def _saved(self) -> Path:
        path = self.program.folder / "context.pickle"
        path.write_bytes(cloudpickle.dumps((self.program, self.settings, self.hooks)))
        return path

    @cached_property
    def backend(self) -> Backend:
        backend = backend_for(self.settings, self.hooks)
        for op in self.program.graph.ops():
            try:
                resolve(op)
            except AttributeError:
                raise InputError(
                    f"the workers do not know the op {op}.\nName the module that defines it with --import."
                ) from None
        return backend

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.program)

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.program, self.plan, self.settings, self.hooks, self.backend.traits.rounding, self._alone)

    def cut(self, names: Collection[str] | None, also: Collection[str] = ()) -> Cut:
        return cuts.whole(self.program) if names is None else cuts.cut(self.program, names, also)

    def engine(self, cut: Cut, variant: Variant = PLAIN, keep_as: Hashable = None) -> Engine:
        """An engine that is not built yet or, with `keep_as`, the one that an earlier task left under that key."""
        if keep_as in self._kept:
            self._kept.move_to_end(keep_as)
            return self._kept[keep_as]
        plan = Plan(self.program, variant.widen) if variant.widen else self.plan
        engine = Engine(self.program, cut, self.backend, plan, variant, self.settings.cuda_graphs)
        if keep_as is not None:
            self._kept[keep_as] = engine
            budget = max(_KEPT_BYTES, self.program.nbytes(self.program.graph.constants))
            while len(self._kept) > 1 and sum(self._weight(kept) for kept in self._kept.values()) > budget:
                self._kept.popitem(last=False)
        return engine

    def _weight(self, engine: Engine) -> int:
        return 2**20 + self.program.nbytes(engine.cut.graph.constants)

    def runs(self, engine: Engine, sample: int, read: Reader, times: int = _RUNS) -> list[tuple[Values, int]]:
        """The different results that the engine gives for one sample, and how often it gives each."""
        inputs = engine.inputs(read)
        twin = engine.inputs(self.program.reader(sample, twin=True)) if self.settings.cuda_graphs else None
        seen: list[tuple[Values, int]] = []
        with lowered_side():
            if twin is not None:
                engine.prime(twin, inputs)
            for _ in range(1 if self.hooks.builds_on_each_run else times):
                got = engine({name: tensor.clone() for name, tensor in inputs.items()})
                self.synchronize()
                if seen and all(_identical(got[name], value) for name, value in seen[-1][0].items()):
                    seen[-1] = seen[-1][0], seen[-1][1] + 1
                else:  # a runtime may write its next result into the same memory
                    seen.append(({k: v.clone() if isinstance(v, Tensor) else v for k, v in got.items()}, 1))
        return seen

    def run_once(self, engine: Engine, sample: int, read: Reader) -> Values:
        return self.runs(engine, sample, read, times=1)[0][0]

    def carry_on(self, nodes: Sequence[Node], outputs: Sequence[str], read: Reader) -> Values:
        """Run nodes in PyTorch on values that the backend gave. If they raise, those values were wrong."""
        try:
            got = self.judge.run(Cut(Graph((), (), tuple(nodes), tuple(outputs))), read)
            self.synchronize()
        except Exception as error:
            detail = f"PyTorch cannot go on from the lowered values: {failure(error).message}"
            raise Failed(Outcome(Status.MISMATCH, Gap(False, "type", detail=detail))) from error
        return got

    def synchronize(self) -> None:
        """Wait for the GPU, so that an error surfaces in the trial that caused it."""
        if self.program.device.type == "cuda":
            torch.cuda.synchronize(self.program.device)

    def _alone(self, name: str, sample: int, read: Reader) -> Values:
        unit = next(unit for unit in self.program.units if name in unit)
        with suppress(Failed):
            return self.run_once(self.engine(self.cut(unit), keep_as=unit), sample, read)
        return {}

    def reader(self, sample: int, carry: str) -> Reader:
        recorded = self.program.reader(sample)
        return preferring(self.program.shelf(f"{carry}/{sample}"), recorded) if carry else recorded

    def shelve(self, carry: str, sample: int, values: Values) -> None:
        for name, value in values.items() if carry else ():
            if isinstance(value, Tensor):
                self.program.shelf(f"{carry}/{sample}")[name] = value


@lru_cache(maxsize=2)
def _load(path: Path) -> Context:
    return Context(*pickle.loads(path.read_bytes()))


def _identical(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return first is second
    return first.dtype == second.dtype and first.device == second.device and torch.equal(first, second)
