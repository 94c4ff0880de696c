"""Opening the backend in a worker, and proving on a trivial graph that it works at all."""

import gc
import itertools
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch

from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Backend, Exporter, Lowered, Source, Traits
from trt_minimize.backends.generic import Function
from trt_minimize.compare import Rule, compare
from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.executor.pool import Pool
from trt_minimize.executor.reply import counters, failure
from trt_minimize.frontend.imports import import_module
from trt_minimize.frontend.reads import watch_reads
from trt_minimize.frontend.sources import backend_sources
from trt_minimize.graph.ir import Graph, Node, Ref, to_module
from trt_minimize.judge.hooks import Hooks
from trt_minimize.outcome import Outcome, Status
from trt_minimize.scratch import Scratch
from trt_minimize.settings import Settings

# The set-up is broken only if all of these fail: a fault in one op must not pass for that.
_OPS = {"aten.sigmoid.default": "Sigmoid", "aten.abs.default": "Abs", "aten.cos.default": "Cos"}  # with ONNX's names
_LEAST_SECONDS = 30.0  # a backend's first build pays for its start-up
_IMPORT_SECONDS = 10.0, 60.0  # allowed beyond --timeout: to import a plug-in, and to import a backend of ours


class BackendTraits(NamedTuple):
    """A backend's defaults, such as its runtime, may differ between its ways in."""

    as_asked: Traits
    under_compile: Traits


class SmokeBuild:
    """Starts at once, and is asked for its result later."""

    def __init__(self, settings: Settings, hooks: Hooks, pool: Pool, for_onnx_file: bool = False) -> None:
        warm_up(settings, pool, hooks)
        trial, seconds = partial(_try_op, settings, hooks, for_onnx_file), max(settings.timeout, _LEAST_SECONDS)
        self._ask = lambda op: pool.submit(partial(trial, op), seconds)
        first, *self._other_ops = _OPS
        self._first = self._ask(first)

    @cached_property
    def traits(self) -> BackendTraits:
        """Raises `InputError` if the backend's name or options are wrong, and `Inconclusive` if it does not work."""
        answers = itertools.chain([self._first], map(self._ask, self._other_ops))
        for answer in answers:
            if isinstance(result := answer.result(), BackendTraits):
                return result
            message = result.message
        raise Inconclusive(
            f"The backend fails even on a graph of one node, so its set-up is broken and no node is to blame: "
            f"{message}\nRun `trt-minimize doctor`, and check any --option."
        )


def warm_up(settings: Settings, pool: Pool, hooks: Hooks | None = None) -> None:
    """Have every worker open the backend before its next trial."""
    plug_in = None if settings.compiler.form else settings.backend
    isolation, seconds = (settings.imports, plug_in, settings.device), settings.timeout + _IMPORT_SECONDS[not plug_in]
    watch_reads(sources := backend_sources(settings), pool.folder)
    pool.set_up(partial(_open, settings, hooks or Hooks(), sources, pool.folder), seconds, isolation)


def backend_for(settings: Settings, hooks: Hooks) -> Backend:
    for spec in settings.imports:
        import_module(spec)
    if hooks.lower is None:
        return open_backend(settings)
    backend = Function("lower_fn", hooks.lower, {})
    backend.unwraps = True
    return backend


def _open(settings: Settings, hooks: Hooks, sources: list[Path], folder: Path) -> None:
    """Pay for a worker's imports and its CUDA context while the parent loads the model."""
    watch_reads(sources, folder)
    with suppress(InputError, Inconclusive):  # the smoke build reports these
        backend_for(settings, hooks)
        if settings.device and settings.device.startswith("cuda"):
            torch.cuda.set_device(settings.device)
            torch.zeros(1, device=settings.device)
    gc.freeze()  # Torch-TensorRT collects several times in each build, and each time would scan every module


def _try_op(settings: Settings, hooks: Hooks, for_onnx_file: bool, op: str) -> BackendTraits | Outcome:
    """The backend's traits if it lowers a graph of `op` rightly; else what went wrong."""
    backend = backend_for(settings, hooks)
    graph = Graph(("x",), (), (Node("smoke", op, (Ref("x"),)),), ("smoke",))
    x = torch.linspace(-1, 1, 32, device=settings.device).reshape(4, 8)
    source = Source(to_module(graph, {}, unwrap=backend.unwraps), [x.clone()], partial=True)
    try:
        counters.builds += 1
        with torch.no_grad():
            if for_onnx_file and isinstance(backend, Exporter):  # the exporter takes seconds to start, and has no part
                lowered = _from_onnx(backend, _OPS[op], x)
            else:
                lowered = backend.lower(source, {}, settings.cuda_graphs)
            got = lowered.run(x.clone())
    except (Exception, SystemExit) as error:
        return failure(error)
    if not lowered.compiled:
        return Outcome(Status.NOT_LOWERED, message="it was left to PyTorch")
    got = got[0] if isinstance(got, tuple | list) and got else got
    got = got.float() if isinstance(got, torch.Tensor) and got.dtype is backend.traits.rounding else got
    if not (gap := compare(to_module(graph, {})(x)[0], got, Rule(torch.bfloat16))).ok:
        return Outcome(Status.MISMATCH, message=f"the result was wrong. {gap.detail}".strip())
    compiling = backend if settings.route else backend_for(settings.under_compile(), hooks)
    return BackendTraits(backend.traits, compiling.traits)


def _from_onnx(backend: Exporter, op: str, example: torch.Tensor) -> Lowered:
    import onnx.parser

    kind = f"float{list(example.shape)}"
    text = f'<ir_version: 8, opset_import: ["": 17]> smoke ({kind} x) => ({kind} y) {{ y = {op}(x) }}'
    with Scratch() as folder:
        onnx.save(onnx.parser.parse_model(text), path := folder / "smoke.onnx")
        runtime = backend.open(path, {})
    return Lowered(lambda x: runtime.run({"x": x})[0].to(x.device))
