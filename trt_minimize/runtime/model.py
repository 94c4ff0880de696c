"""The user's model as a module that is lowered, with a fix or without one."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trt_minimize.backends import open_backend
from trt_minimize.backends.base import Backend
from trt_minimize.compare import lowest
from trt_minimize.errors import InputError, unknown
from trt_minimize.frontend.binding import Binder
from trt_minimize.frontend.device import choose_device
from trt_minimize.frontend.prepare import lowered_precision
from trt_minimize.frontend.subject import load_subject
from trt_minimize.frontend.widening import widened
from trt_minimize.graph.capture import capture
from trt_minimize.graph.layout import copied
from trt_minimize.graph.original import original_program
from trt_minimize.graph.program import Call, Program
from trt_minimize.graph.record import record
from trt_minimize.graph.shapes import Symbols
from trt_minimize.report.model import Changes
from trt_minimize.runtime.engine import Lowering
from trt_minimize.runtime.hybrid import Hybrid, variant_of, with_elements
from trt_minimize.settings import Settings
from trt_minimize.torch_private import pytree


class LoweredModel(nn.Module):
    """The backend builds it in its first call, or in `build`."""

    def __init__(
        self,
        model: Any,
        inputs: Any,
        settings: Settings,
        changes: Changes | None = None,
        graph: str = "",
        backend: Backend | None = None,
    ) -> None:
        super().__init__()
        changes = changes or Changes()
        self._device = device = choose_device(settings)
        settings = replace(settings, device=str(device))
        subject = load_subject(model, inputs, settings, device)
        settings, self._widens = lowered_precision(subject, settings), subject.given is not None
        is_original = changes.original or bool(changes.original_nodes)
        captured = capture(subject.exported, subject.graph, settings, functional=not is_original)
        self._binder, self._symbols = Binder(subject.exported), Symbols(captured, settings.profile)
        self._on_cpu, self._layout = captured.on_cpu, subject.exported.call_spec.out_spec
        self._admitted: set[object] = set()
        samples = [self._admit(self._binder.bind(each.read(), each.name), each.name) for each in subject.samples]
        on_cpu = {captured.weights[name] for name in captured.on_cpu if name in captured.weights}

        def weight(path: str) -> Tensor:
            return captured.tensors[path].to("cpu" if path in on_cpu else device, copy=True).contiguous()

        with self._on_device():
            first, calls = samples[0], [Call(subject.samples[0].name, 0, fresh=True)]
            if is_original:
                program = original_program(captured, copied(first), weight, self._symbols, calls, settings, Path())
            else:
                program = record(captured, lambda _: first, weight, self._symbols, calls, settings, None)
            fallback = [*changes.pytorch_nodes, *changes.original_nodes, *_at_sites(program, changes.pytorch_sites)]
            named = {*changes.fp32_nodes, *changes.unquantized_nodes, *fallback}
            for name in named - program.nodes.keys():
                raise InputError(f"this fix is for another model: {unknown('node', name, program.nodes)}")
            if graph not in ("", program.digest) and named:
                raise InputError("the model has changed since this fix was found.\nHunt it again with --fix.")
            program = replace(program, follows=frozenset(changes.following_casts))
            lowering = Lowering(program, backend or open_backend(settings), settings.cuda_graphs)
            self.rounding = lowest(program.precision, lowering.backend.traits.rounding)
            variant, held_too = variant_of(program, changes), with_elements(program, fallback)
            self._hybrid = Hybrid(lowering, held_too, variant, lambda name: weight(program.weights[name]))
        self._first = None if program.state else copied(first)

    @torch.no_grad()
    def build(self) -> "LoweredModel":
        """Build it now, unless a call would change its state."""
        if self._first is not None:
            with self._on_device():
                self._hybrid(self._first)
        self._first = None
        return self

    @property
    def compiled(self) -> bool:
        return bool(self._hybrid.compiled or self._hybrid.state)

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._binder.bind_call(copied((args, kwargs), widened) if self._widens else (args, kwargs), "the call")
        inputs, self._first = self._admit(given, "the call"), None
        with self._on_device():
            results = self._hybrid(inputs)
        for name in self._hybrid.written:
            if inputs[name].device != given[name].device:
                given[name].copy_(inputs[name])
        return pytree.tree_unflatten(results, self._layout)

    def _admit(self, inputs: dict[str, Any], sample: str) -> dict[str, Any]:
        """The inputs on the hunt's device, once their shapes are checked."""
        if (key := tuple(getattr(x, "shape", None) for x in inputs.values())) not in self._admitted:
            self._symbols.admit(sample, inputs)
            self._admitted.add(key)
        moving = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and name not in self._on_cpu}
        elsewhere = {name: x for name, x in moving.items() if x.device != self._device}
        return inputs | copied(elsewhere, lambda x: x.to(self._device))

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _at_sites(program: Program, sites: list[list[str]]) -> list[str]:
    origins = ((name, program.origins[name]) for name in program.listed(program.nodes))
    return [name for name, at in origins if [at.module, program.nodes[name].op, at.source or ""] in sites]
