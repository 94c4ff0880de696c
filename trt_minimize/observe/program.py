"""A module that was built ahead of time. Its reference is a copy of the exported program, with its own state."""

import copy
import itertools
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from trt_minimize.frontend.binding import Arguments, Binder
from trt_minimize.frontend.moving import moved_program
from trt_minimize.frontend.results import labelled
from trt_minimize.graph.functional import calls_of, writes_anything
from trt_minimize.graph.layout import copied, example_of, identical, is_plain, storage_of
from trt_minimize.graph.shapes import show
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.journal import Journal, Record, Step
from trt_minimize.observe.judging import LiveCriteria, narrowest_in
from trt_minimize.observe.keeping import Inputs, LiveCall, Results
from trt_minimize.observe.values import as_reference, op_imports, reference_inputs, snapshot
from trt_minimize.observe.watch import Watch
from trt_minimize.quiet import hushed
from trt_minimize.torch_private import pytree, with_weights

_UNCALLED = "The script never called this build, so it was judged on its example inputs."


class ProgramWatch(Watch):
    """One step in the life of a build: as it was built, refitted, copied or loaded."""

    stands_in = False  # the script did not get its own build
    floor: torch.dtype | None = None  # a precision to which the build lowers floats

    def __init__(self, journal: Journal, record: Record, program: ExportedProgram) -> None:
        """`program` has its weights on the CPU, and nothing changes it."""
        super().__init__(journal, record.build)
        self.record, self.program = record, program
        self.mode: Callable[[], Step | None] = lambda: None  # a mode of the runtime that the script has turned on
        self.around: Callable[[Any], Any] = lambda built: built  # it turns a failure that is only logged into an error
        self._numbers = itertools.count(1)
        self._binder = Binder(program)
        self._exposed: dict[str, Tensor] = {}  # the built module's buffers, as the last call left them
        self._again: Callable[[Callable[[Tensor], Tensor]], Any] | None = None

    @classmethod
    @hushed()
    def of(cls, journal: Journal, record: Record, program: ExportedProgram) -> "ProgramWatch":
        """Take a copy of `program` before the compiler or the script can change it, and save it."""
        own = with_weights(program, _weights(program))
        own.example_inputs = program.example_inputs and snapshot(program.example_inputs)
        record.imports, record.nodes = op_imports(own.graph_module), len(calls_of(own.graph))
        with journal.guarding(record.build.label, needed=journal.keeps_all):
            with journal.storing(journal.new_file("graph", ".pt2")) as path:
                torch.export.save(own, path)
            record.model = path.name
        frozen = _map_weights(program, lambda _, x: _like(x, x, torch.device("cpu")))
        frozen.example_inputs = own.example_inputs
        return cls(journal, record, frozen)

    def followed(self, step: Step | None, program: ExportedProgram | None = None) -> "ProgramWatch":
        """What becomes of this build in `step`, which may bring a `program` with new weights."""
        record = self.record.sibling(step, new_build=program is not None)
        if program is None:
            watch = ProgramWatch(self.journal, record, self.program)
            if self.is_stateful and "_module" in vars(self):
                watch._module = copy.deepcopy(self._module)
        else:
            watch = ProgramWatch.of(self.journal, record, program)
        watch.floor, watch.mode, watch.stands_in = self.floor, self.mode, self.stands_in
        watch.around = self.around
        return watch

    @hushed()
    def with_weights(self, changed: Mapping[str, Tensor]) -> ExportedProgram:
        weights = _weights(self.placed)
        new = {name: _like(weights[name], changed[name]) for name in changed.keys() & weights.keys()}
        program = with_weights(self.placed, weights | new)
        program.example_inputs = self.program.example_inputs
        return program

    def differing(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = self.program.state_dict
        return {k: x for k, x in weights.items() if k in own and not identical(own[k].detach(), x.detach().cpu())}

    @cached_property
    @hushed()
    def placed(self) -> ExportedProgram:
        """The program with weights of its own, on the device of the build. It takes that memory only when needed."""
        homes = {spec.target: spec.arg.name for spec in self.program.graph_signature.input_specs}
        examples = {node.name: example_of(node) for node in self.program.graph.find_nodes(op="placeholder")}
        program = _map_weights(self.program, lambda k, x: _like(x, x, examples[homes[k]].device) if k in homes else x)
        if self.build.device != "cuda" or any(getattr(x, "is_cuda", False) for x in examples.values()):
            return program
        gpu = torch.device("cuda", torch.cuda.current_device())
        return moved_program(program, gpu, share_parameters=True, any_strides=True)

    @cached_property
    def is_stateful(self) -> bool:
        return writes_anything(self.program)

    @cached_property
    def criteria(self) -> LiveCriteria:  # type: ignore[override]
        return LiveCriteria(self.journal, self.build, narrowest_in(self.program.graph_module), self.floor)

    @cached_property
    def _module(self) -> fx.GraphModule:
        return as_reference(self.new_module(), self.journal.settings)

    @hushed()
    def new_module(self) -> fx.GraphModule:
        """The program in PyTorch, with buffers of its own."""
        own = _map_weights(self.placed, lambda _, x: nn.Parameter(x, False) if type(x) is nn.Parameter else _like(x, x))
        return own.module(check_guards=False)

    def judged(self, built: Callable[..., Any], args: Any, kwargs: Any, module: Any) -> Any:
        """Make the call `built(*args, **kwargs)`. If `module` is one, the script can reach its buffers."""
        if not self.can_judge(pytree.tree_leaves((args, kwargs))):
            return built(*args, **kwargs)
        return self._judged(built, args, kwargs, module if isinstance(module, nn.Module) else None)

    def _judged(self, built: Callable[..., Any], args: Any, kwargs: Any, module: nn.Module | None) -> Any:
        inputs = None
        with self.journal.guarding(self.build.label):
            self._follow_buffers(module)
            inputs = pytree.tree_leaves(self._binder.arguments(self._binder.bind_call((args, kwargs), "the call")))
        if inputs is None:
            return built(*args, **kwargs)

        built = self.around(built)

        def again(change: Callable[[Tensor], Tensor]) -> Any:
            given = pytree.tree_map_only(Tensor, change, (args, kwargs))
            return built(*given[0], **given[1])

        self._again = again
        try:
            return self.call(lambda: built(*args, **kwargs), inputs, next(self._numbers))[0]
        finally:
            self._again = None
            self._exposed = {k: x.clone() for k, x in module.named_buffers()} if module and self.is_stateful else {}

    def judge_on_examples(self, built: Callable[..., Any], note: str = _UNCALLED) -> None:
        """For a build that the script has not called."""
        if self.record.judged or self.record.misses:
            return
        with self.journal.guarding(self.build.label), torch.no_grad():
            args, kwargs = self.examples()
            self.record.notes.append(note)
            self._judged(built, args, kwargs, None)

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """The leaves of a call, under the names of the program's inputs."""
        return dict(zip(self._binder.names, pytree.tree_leaves((args, kwargs)), strict=True))

    def examples(self) -> Arguments:
        nodes = {node.name: example_of(node) for node in self.placed.graph.find_nodes(op="placeholder")}
        leaves = zip(self._binder.names, pytree.tree_leaves(self.program.example_inputs), strict=True)
        placed = {name: x.to(nodes[name].device, copy=True) if isinstance(x, Tensor) else x for name, x in leaves}
        return self._binder.arguments(placed)

    def copies(self, inputs: Inputs) -> Inputs:
        return copied(list(inputs))

    def reference(self, inputs: Inputs) -> Any:
        return self._run(self._module, inputs)

    def reference_from_here(self) -> Callable[[], Callable[[Inputs], Any]]:
        if not self.is_stateful:
            return lambda: self.reference
        state = {name: buffer.clone() for name, buffer in self._module.named_buffers()}

        def with_that_state() -> Callable[[Inputs], Any]:
            module = as_reference(self.new_module(), self.journal.settings)
            for name, buffer in module.named_buffers():
                buffer.copy_(state[name])
            return partial(self._run, module)

        return with_that_state

    def _run(self, module: fx.GraphModule, inputs: Inputs) -> Any:
        """The caller's autocast does not reach into an engine."""
        with torch.autocast(self.build.device, enabled=False), reference_inputs(inputs, self.journal.settings) as given:
            args, kwargs = self._arguments(given)
            return module.forward(*args, **kwargs)

    def place(self, inputs: Inputs, before: Inputs, failed: bool) -> tuple[Record, Any]:
        follows = len(self.record.samples) >= self.record.judged or not self.is_stateful
        return self.record, self._arguments(before) if follows else None

    def suspect(self, call: LiveCall, expected: Results) -> tuple[Step | None, bool]:
        pairs = zip(self._binder.names, call.inputs, strict=True)
        strided = [(name, x) for name, x in pairs if is_plain(x) and not x.is_contiguous()]
        if strided and not self.is_stateful and self._is_right_when_contiguous(expected):
            name, x = strided[0]
            layout = f"The input {name} is not contiguous (shape {show(x.shape)}, strides {show(x.stride())})."
            return step_here("input", layout), True
        return self.mode() or self.record.step, False

    def is_state(self, expected: Tensor) -> bool:
        return self.is_stateful and storage_of(expected) in map(storage_of, self._module.buffers())

    def _is_right_when_contiguous(self, expected: Results) -> bool:
        if self._again is None:
            return False
        try:
            got = labelled(self._again(Tensor.contiguous))
        except Exception:
            return False
        return all(gap.ok for gap in self.criteria.gaps(expected, got, (), None).values())

    def _follow_buffers(self, module: nn.Module | None) -> None:
        """What the script writes to a buffer between calls, as when it clears a cache, the reference gets too."""
        if module is not None and self._exposed:
            own = dict(self._module.named_buffers())
            for name, buffer in module.named_buffers():
                if name in own and not identical(buffer, self._exposed.get(name)):
                    own[name].copy_(buffer.detach())

    def _arguments(self, inputs: Inputs) -> Arguments:
        return self._binder.arguments(dict(zip(self._binder.names, inputs, strict=True)))


def label_of(program: ExportedProgram) -> str:
    stacks = (node.meta.get("nn_module_stack") for node in program.graph.nodes)
    return next((str(next(iter(stack.values()))[1]).rpartition(".")[2] for stack in stacks if stack), "model")


def _weights(program: ExportedProgram) -> dict[str, Any]:
    return {**program.state_dict, **program.constants}


def _map_weights(program: ExportedProgram, change: Callable[[str, Tensor], Tensor]) -> ExportedProgram:
    """A copy with `change` applied to the name and the value of each weight that is a plain tensor."""
    return with_weights(program, {k: change(k, x) if is_plain(x) else x for k, x in _weights(program).items()})


def _like(weight: Tensor, value: Tensor, device: torch.device | None = None) -> Tensor:
    """A copy of `value`, which is a parameter if `weight` is."""
    with torch.inference_mode(False):
        copy_ = value.detach().to(device or weight.device, copy=True)
        return nn.Parameter(copy_, weight.requires_grad) if isinstance(weight, nn.Parameter) else copy_
