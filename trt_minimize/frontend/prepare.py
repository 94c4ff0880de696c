"""A loaded model and its samples -> the case that gives the verdict, and the two graphs in which faults are sought."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from trt_minimize.compare import QUANTIZED_AGREEMENT, Rule, compare, lowest
from trt_minimize.errors import Inconclusive, InputError, summarize
from trt_minimize.frontend import modelopt, saved_graph
from trt_minimize.frontend.binding import Arguments, Binder
from trt_minimize.frontend.case import Case, SavedModel
from trt_minimize.frontend.custom_ops import module_of
from trt_minimize.frontend.inputs import Sample
from trt_minimize.frontend.moving import export, moved_module, moved_program
from trt_minimize.frontend.reference import CannotRun, run_reference
from trt_minimize.frontend.results import STRUCTURE, outputs_among
from trt_minimize.frontend.saving import save_for_workers
from trt_minimize.frontend.subject import Subject
from trt_minimize.frontend.widening import HALVES, following_casts, weight_bytes
from trt_minimize.graph.capture import DTYPES, Capture, capture
from trt_minimize.graph.functional import calls_of, writes_anything
from trt_minimize.graph.ir import Ref, quantization_is_simulated, resolve
from trt_minimize.graph.layout import copied, floats_as
from trt_minimize.graph.original import original_program
from trt_minimize.graph.precision import Dtypes, clamp_extreme
from trt_minimize.graph.program import Call, Program
from trt_minimize.graph.record import record, store_weights
from trt_minimize.graph.resizing import Axis, Point, other_points, shapes_at
from trt_minimize.graph.shapes import Symbols, show
from trt_minimize.registry import Form
from trt_minimize.report.model import Quantization
from trt_minimize.settings import Settings
from trt_minimize.store.tensors import TensorStore
from trt_minimize.torch_private import OpOverload, pytree


@dataclass(frozen=True)
class Prepared:
    case: Case
    functional: Program | None  # None if torch cannot make it
    problem: str  # why the functional graph cannot be searched, if it cannot
    original: Callable[[], Program]  # made when it is needed
    rewritten: bool  # the two graphs differ in more than in-place ops on values that nothing else sees
    swapped: bool  # they differ in such ops
    has_effects: bool  # it writes to an input or a buffer, or an input is not contiguous
    settings: Settings  # with the precision, the metrics and the imports that the model implies
    notes: list[str]
    quantization: Quantization | None = None
    reference: torch.dtype | None = None  # of the weights with which PyTorch ran it
    user_nodes: tuple[str, ...] = ()
    functionalization_error: str = ""
    record_for_cuts: Callable[[], Program] | None = None  # if `functional` serves only to judge the whole model
    axes: tuple[Axis, ...] = ()
    resized: Mapping[str, Point] = field(default_factory=dict)  # the samples that were made at other sizes
    right_sizes: tuple[Point, ...] = ()  # at which a sweep has found the build right


def lowered_precision(subject: Subject, settings: Settings) -> Settings:
    """Beside a reference in fp32, a model that was given in half precision is that reference under a cast."""
    return replace(settings, precision=settings.precision or HALVES[subject.dtype]) if subject.given else settings


def prepare(
    subject: Subject,
    settings: Settings,
    form: Form | None,
    repeat: bool,
    folder: Path,
    on_case: Callable[[Case, Settings], None],
) -> Prepared:
    """`form` is how the backend takes the user's model. `on_case` is called as soon as that can be built.

    When this returns, no part of the result holds a weight.
    """
    device, binder = torch.device(settings.device or "cpu"), Binder(subject.exported)
    settings = lowered_precision(subject, settings)
    own = capture(subject.exported, subject.graph, settings, functional=False)
    modelopt.check_runs(own.graph, settings.compiler.needs_gpu, device)
    quantization = _quantization(own, subject, settings)
    symbols = Symbols(own, settings.profile)
    functionalized = cache(partial(_functional, subject, settings))

    def place(sample: Sample) -> Arguments:
        inputs = binder.bind(sample.read(), sample.name)
        symbols.admit(sample.name, inputs)
        moving = {name: value for name, value in inputs.items() if name not in own.on_cpu}
        return binder.arguments(inputs | copied(moving, lambda tensor: tensor.to(device)))

    samples = [replace(sample, read=partial(place, sample)) for sample in subject.samples]
    dtypes = (leaf.dtype for leaf in pytree.tree_leaves(own.examples) if isinstance(leaf, Tensor))
    case = Case(folder, device, binder.names, rounding=lowest(*dtypes), part=bool(settings.route))
    case = replace(case, unquantized=quantization == "loss", weight_bytes=weight_bytes(subject.exported))
    if device.type == "cuda" and isinstance(subject.module, fx.GraphModule):
        case = replace(case, cpu_inputs=tuple(subject.module.meta.get(saved_graph.ON_CPU, ())))
    with suppress(NotImplementedError, TypeError):
        case = replace(case, output_layout=pytree.treespec_dumps(subject.exported.call_spec.out_spec))
    share, stateful = True, False
    if writes_anything(subject.exported):  # only the functional form tells what it writes to, and that can take long
        model = functionalized()[0]
        share = model is not None and model.parameters.keys().isdisjoint(model.state)
        stateful = model is None or bool(model.state)
    ways = _ways_to_run(subject, device, share)
    if quantization == "loss":
        ways = ((lambda new=new: modelopt.switch_off(new()), saved) for new, saved in ways)  # type: ignore[misc]

    def invent(case: Case) -> Iterator[Iterator[Sample]]:
        """The sizes that a sweep has doubted, or else a second size of each axis that no sample varies."""
        axes = symbols.axes()

        def at(point: Point, is_doubted: bool) -> Sample:
            points[name := _name_of(point, axes, case)] = point
            return Sample(name, partial(case.resized, point, axes), resized=not is_doubted)

        for point in settings.sizes:
            yield iter([at(point, is_doubted=True)])
        if not (settings.sweep or settings.built or settings.route or case.is_stateful):
            for axis, alternatives in zip(axes, other_points(axes), strict=True):
                yield (at(point, is_doubted=False) for point in alternatives if len(set(axis.seen)) == 1)

    points: dict[str, Point] = {}
    run = partial(run_reference, replace(case, is_stateful=stateful), samples=samples, repeat=repeat, invent=invent)
    case, saved, notes = _with_reference(ways, run)
    dynamic = {name: bounds for name in own.graph.inputs if (bounds := symbols.bounds(own.examples[name]))}
    saved = replace(saved, ranged=bool(dynamic and (settings.profile or subject.module)))
    low = _export_in_low_precision(subject, case, settings)
    case = replace(case, dynamic=dynamic, saved=save_for_workers(subject, saved, form, settings, folder, notes, low))
    if settings.precision and not case.saved.cast:
        notes.append("The model's graph was cast node by node. Casting the module itself may give another result.")
    if quantization == "loss":
        settings = with_default_metrics(settings, case, notes)
    settings = replace(settings, imports=tuple(dict.fromkeys((*settings.imports, *_op_modules(own, subject)))))
    on_case(case, settings)
    model, refusal = functionalized()
    problem = refusal and f"torch cannot bring the model to functional form: {refusal}"

    def inputs_of(call: Call) -> dict[str, Any]:
        return {name: x for name, x in case.named(case.arguments(call)).items() if name in own.graph.inputs}

    read = TensorStore(folder / "weights", device).__getitem__
    own, functional, recording = store_weights(own, folder, device), None, None
    if case.random:
        problem = "some of the model's outputs are random"
    elif model:
        model = store_weights(model, folder, device)
        try:
            for form_of_model in _with_low_precision_masks(model, settings):
                recording = partial(record, form_of_model, inputs_of, read, symbols, case.calls, settings, folder)
                functional = recording(for_cuts=not settings.plans_only)  # most precisions hold, and are not searched
                if not (problem := _difference(functional, case)):
                    break
            assert functional
            functional = replace(functional, follows=_following(own, low, subject, settings))
        except Inconclusive:
            raise
        except RuntimeError as error:
            problem = f"PyTorch cannot run the model's functional form: {error}"
    if quantization == "loss" and problem:
        raise Inconclusive(f"The model's quantizers could not be turned off: {problem}. Hunt its export instead.")
    if functional and not case.saved.cast:
        notes += Dtypes(functional).notes()
    strided = any(not x.is_contiguous() for x in inputs_of(case.calls[0]).values() if isinstance(x, Tensor))
    return Prepared(
        case=case,
        functional=functional,
        problem=problem,
        original=lambda: original_program(own, inputs_of(case.calls[0]), read, symbols, case.calls, settings, folder),
        rewritten=model is None or model.rewritten or bool(model.mutations),
        swapped=model is not None and model.swapped,
        has_effects=strided or model is None or bool(model.mutations),
        settings=settings,
        notes=subject.notes + notes,
        quantization=quantization,
        reference=torch.float32 if subject.given else subject.dtype,
        user_nodes=tuple(calls_of(subject.graph)),
        functionalization_error=refusal,
        record_for_cuts=recording if settings.plans_only else None,
        axes=symbols.axes(),
        resized={call.sample: points[call.sample] for call in case.calls if call.sample in points},
    )


def _name_of(point: Point, axes: Sequence[Axis], case: Case) -> str:
    shapes = shapes_at(point, axes, case.named(case.arguments(case.calls[0])))
    return ", ".join(f"{name} {show(shape)}" for name, shape in shapes.items())


def _quantization(model: Capture, subject: Subject, settings: Settings) -> Quantization | None:
    """Which question a hunt of a quantized model answers."""
    ops = [node.op for node in model.graph.nodes if node.is_quantization]
    asks_for_loss = settings.reference and (ops or modelopt.has_quantizers(subject.module) or not settings.precision)
    for path in (path for path, x in model.tensors.items() if asks_for_loss and modelopt.is_on_a_grid(x)):
        raise InputError(
            f"--reference float needs the unquantized weights, and {path} is already rounded to a few steps.\n"
            "Pass the model as it was before its quantizers were folded, or drop the flag."
        )
    if not ops or settings.reference != "float":
        return "engine" if ops else None
    for op in (op for op in ops if not quantization_is_simulated(op)):
        raise InputError(
            f"--reference float cannot turn off {op}, since such a model no longer holds its weights as floats.\n"
            "Drop the flag to compare the build with the quantized model."
        )
    if settings.level != "aten" or settings.strategy != "auto":
        raise InputError("--reference float ranks whole quantized layers, so it takes no --level or --strategy.")
    return "loss"


def with_default_metrics(settings: Settings, case: Case, notes: list[str]) -> Settings:
    """For the loss from quantization: one for the outputs that are floats, and one for those that are labels."""
    if settings.metrics:
        return settings
    outputs = (each for label, each in case.reference(case.calls[0]).items() if label != STRUCTURE)
    implied = {"cosine" if each.is_floating_point() else "top1": QUANTIZED_AGREEMENT for each in outputs}
    said = " and ".join(f"{name}={limit}" for name, limit in implied.items())
    notes.append(f"No --metric says how much loss is too much, so {said} was used.")
    return replace(settings, metrics=implied)


def _functional(subject: Subject, settings: Settings) -> tuple[Capture | None, str]:
    try:
        return capture(subject.exported, subject.graph, settings), ""
    except (InputError, Inconclusive):
        raise
    except Exception as error:
        return None, summarize(error, 200)


def _with_low_precision_masks(model: Capture, settings: Settings) -> list[Capture]:
    """No cut can pass through a mask of fp32's extreme. So the model is tried first with that of the low precision."""
    if not settings.precision:
        return [model]
    nodes = tuple(node.mapped(partial(clamp_extreme, DTYPES[settings.precision])) for node in model.graph.nodes)
    return [model] if nodes == model.graph.nodes else [replace(model, graph=replace(model.graph, nodes=nodes)), model]


def _export_in_low_precision(subject: Subject, case: Case, settings: Settings) -> ExportedProgram | None:
    """The model exported in the lowered side's precision, where there is a way to get that."""
    if isinstance(subject.given, ExportedProgram):
        return subject.given
    if settings.precision and subject.module and not settings.route:
        dtype = DTYPES[settings.precision]
        arguments = floats_as(dtype, case.arguments(case.calls[0]))
        with suppress(Exception):  # the verdict will show why, if the model itself cannot be cast
            return export(moved_module(subject.module, case.device, False).to(dtype), arguments, [{}] * len(case.names))
    return None


def _following(full: Capture, low: ExportedProgram | None, subject: Subject, settings: Settings) -> frozenset[str]:
    if low is None:
        return subject.widened
    graph = low.graph if subject.graph is subject.exported.graph else subject.graph
    return following_casts(full, capture(low, graph, settings, functional=False))


def _ways_to_run(subject: Subject, device: torch.device, share: bool) -> Iterator[tuple[Callable[[], Any], SavedModel]]:
    """The user's module if it runs on `device`; otherwise its export, which can be moved there as a whole."""
    if subject.module:
        yield partial(moved_module, subject.module, device, share), SavedModel(module=Path("module.pt"))
    for any_strides in (False, True):
        move = partial(moved_program, subject.exported, device, share, any_strides)
        yield (lambda move=move: move().module(check_guards=False)), SavedModel(any_strides=any_strides)  # type: ignore[misc]


def _with_reference(
    ways: Iterable[tuple[Callable[[], Any], SavedModel]], run: Callable[[Callable[[], Any]], tuple[Case, list[str]]]
) -> tuple[Case, SavedModel, list[str]]:
    refusals = []
    for new_model, saved in ways:
        try:
            case, notes = run(new_model)
        except CannotRun as refusal:
            refusals.append(refusal)
        else:
            return case, saved, notes
    raise refusals[0]


def labelled_outputs(program: Program) -> dict[str, str]:
    """Which of the functional graph's outputs each label of `Results` stands for. A literal has none."""
    results = [leaf for leaf in program.results if isinstance(leaf, Ref | int | float)]
    labels = {f"output {at}": leaf.name for at, leaf in enumerate(results) if isinstance(leaf, Ref)}
    return labels | {f"input {name}": output for name, output in program.mutations.items()}


def _difference(program: Program, case: Case) -> str:
    """How our own graph, run by our own interpreter, departs from the user's model."""
    names, allocates = labelled_outputs(program), any(node.is_uninitialised for node in program.graph.nodes)

    def agrees(call: Call, label: str) -> bool:
        if label not in names or label not in case.labels[call.values]:
            return label in outputs_among(case.labels[call.values])
        expected, ours = case.expected(call)[label], program.reader(call)(names[label])
        if allocates and expected.shape == ours.shape:  # we have zeros wherever nothing was written
            expected = expected.masked_fill(ours == 0, 0)
        return compare(expected, ours, Rule(case.rounding)).ok

    for call in {call.values: call for call in case.calls}.values():
        for label in dict.fromkeys([*case.labels[call.values], *outputs_among(names)]):
            if not agrees(call, label):
                return f"the functional graph does not give the model's own {label} for {call.sample}"
    return ""


def _op_modules(model: Capture, subject: Subject) -> tuple[str, ...]:
    """The code that registered the model's custom ops here."""
    ops = [op for name in model.graph.custom_ops() if isinstance(op := resolve(name), OpOverload)]
    modules = (module_of(op) for op in ops)
    packages = (name for name in modules if hasattr(sys.modules.get(name.partition(".")[0]), "__path__"))
    return tuple(dict.fromkeys([*subject.code, *packages])) if ops else ()
