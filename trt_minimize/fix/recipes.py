"""A verified fix in terms that need nothing of this package: compile options, plain PyTorch, or ModelOpt's own."""

import glob
import pprint
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.excerpt import excerpt
from trt_minimize.frontend.mixed import mixed_precision
from trt_minimize.frontend.parts import WHOLE_MODEL
from trt_minimize.graph.precision import has_headroom
from trt_minimize.graph.program import Program
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.runtime.hybrid import variant_of
from trt_minimize.search.module_tree import Plan, is_at_or_inside, outermost
from trt_minimize.settings import Settings, Variant
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import whole

_SMALL_MODULE = 32  # nodes
_UNTESTED = "# The plan was tested on the graph. To test this code, put it before the compile and `run` it again."
_MASK = 1e30  # a value of this size is the fill of a mask


def start_recipe(inquiry: Inquiry, changes: Changes) -> Callable[[], str]:
    """Start the user's own build with the recipe for `changes`. The result gives the code, or "" if it misses."""
    oracle = inquiry.searches[0].oracle
    program, saved = oracle.program, oracle.context.case.saved
    if changes == Changes(options=changes.options) and inquiry.traits.call:
        answer = oracle.whole(variant=variant_of(program, changes))
        code = inquiry.traits.call(inquiry.traits.environment["compile_options"] | changes.options)
        return lambda: code if answer.result().status is Status.MATCH else ""

    if changes.unquantized_nodes and changes.fp32_nodes:
        return lambda: ""
    if changes.unquantized_nodes:  # the graph without those nodes is the very one that ModelOpt then exports
        quantizers = modules_of(program, changes.unquantized_nodes)
        return lambda: modelopt_code(quantizers) if all(name.endswith("_quantizer") for name in quantizers) else ""

    modules, large = _as_modules(program, frozenset(changes.fp32_nodes))
    if not (modules and program.precision and changes == Changes(changes.options, fp32_nodes=changes.fp32_nodes)):
        return lambda: ""
    added = variant_of(program, changes).options
    code = "\n".join(
        [
            mixed_code(program.precision, Changes(fp32_modules=list(modules), fp32_outputs=list(large))),
            *(f"# Compile it with {k}={v!r}." for k, v in added),
        ]
    )
    if not (saved.has_module and saved.cast):  # the hunt has a graph, and not the module
        return lambda: f"{code}\n{_UNTESTED}" if inquiry.settings.route else ""
    answer = oracle.verdict.submit(_mixed, modules, large, added)
    return lambda: code if answer.result().status is Status.MATCH else ""


def in_fp32(program: Program, names: frozenset[str]) -> frozenset[str]:
    """`names`, the rest of each small module that they are in, and the readers of each value that lacks headroom.

    So the plan can be told in module paths, and no value is cast back where it could overflow on other samples.
    """
    paths = {name: f"{origin.module}." for name, origin in program.origins.items() if name in program.nodes}
    modules = ({name for name in paths if paths[name].startswith(path)} for path in {paths[n] for n in names} - {"."})
    chosen = set(names.union(*(inside for inside in modules if len(inside) <= _SMALL_MODULE)))
    for node in program.graph.nodes:
        if any(operand in chosen and _is_large(program, operand) for operand in node.operands):
            chosen.add(node.name)
    return frozenset(chosen)


def _is_large(program: Program, name: str) -> bool:
    value = program.values.get(name)
    if program.precision is not torch.float16 or not (value and value.dtype.is_floating_point):
        return False
    sizes = (program.reader(call)(name).abs() for call in program.calls if call.values in program.stored)
    return not all(has_headroom(float(x[x < _MASK].max()), program.precision) for x in sizes if (x < _MASK).any())


def _as_modules(program: Program, names: frozenset[str]) -> tuple[Plan, Plan]:
    """The modules that hold just these nodes and, of them, those whose results must stay in fp32 for their readers."""
    computing = [name for name in program.listed(program.nodes) if not program.nodes[name].only_moves]
    others = modules_of(program, (name for name in computing if name not in names))
    whole = (m for m in modules_of(program, sorted(names)) if m and not any(is_at_or_inside(o, m) for o in others))
    modules = outermost(whole)

    def holder(name: str) -> str | None:
        path = program.origins[name].module
        return next((each for each in modules if is_at_or_inside(path, each)), None)

    leaving = (n for n in names if holder(n) and any(holder(user) != holder(n) for user in program.users[n]))
    large = outermost(str(holder(name)) for name in leaving if _is_large(program, name))
    is_whole = large or all(holder(name) for name in names.intersection(computing))
    return (modules, large) if is_whole else ((), ())


def modelopt_code(quantizers: list[str]) -> str:
    listed = "".join(f"    {glob.escape(name)!r},\n" for name in quantizers)
    return f"""unquantized = [\n{listed}]
# Add this to the configuration that you give to mtq.quantize:
disabled = [{{"quantizer_name": name, "enable": False}} for name in unquantized]
config = {{**config, "quant_cfg": [*config["quant_cfg"], *disabled]}}"""


def modules_of(program: Program, names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(program.origins[name].module for name in names))


def _mixed(context: Context, modules: Plan, large: Plan, options: Any) -> Outcome:
    """The user's module under `mixed_precision`, built and called as they would."""
    saved = replace(context.case.saved, in_fp32=modules, fp32_outputs=large)
    return whole(replace(context, case=replace(context.case, saved=saved)), Variant(options))


def mixed_code(dtype: torch.dtype, changes: Changes) -> str:
    ours = excerpt(mixed_precision)
    lines, arguments = [f"in_fp32 = {pprint.pformat(changes.fp32_modules, width=100, compact=True)}"], ["in_fp32"]
    if changes.fp32_outputs and (
        rounded := [path for path in changes.fp32_modules if path not in changes.fp32_outputs]
    ):
        lines.append(f"cast_back = {pprint.pformat(rounded, width=100, compact=True)}")
        arguments.append("fp32_outputs=set(in_fp32) - set(cast_back)")
    elif changes.fp32_outputs:
        arguments.append("fp32_outputs=in_fp32")
    if changes.parts not in ([], [WHOLE_MODEL]):
        arguments.append(f"parts={changes.parts}")
    if changes.multiplying:
        arguments.append(f"multiplying={changes.multiplying}")
    if changes.low_precision_results:
        arguments.append("fp32_results=False")
    return "\n".join(
        [
            *ours.imports,
            "",
            "",
            ours.code,
            "",
            "",
            *lines,
            f"model = mixed_precision(model, {dtype}, {', '.join(arguments)})",
        ]
    )


def compile_code(settings: Settings, changes: Changes) -> list[str]:
    """The lines that compile each part of a model, for a backend of `torch.compile`."""
    if settings.compiler.exports or not (settings.compiler.compiles and settings.compiler.form):
        return []
    options = {**settings.under_compile().options, **changes.options}
    arguments = f"backend={settings.backend!r}" + (f", options={options!r}" if options else "")
    lines = [f"import {settings.compiler.library}"] if settings.compiler.library else []
    if changes.parts == [WHOLE_MODEL]:
        return [*lines, f"model.forward = torch.compile(model.forward, {arguments})"]
    return [
        *lines,
        f"for path in {changes.parts!r}:",
        "    is_module = path in dict(model.named_modules(remove_duplicate=False))",
        '    owner, _, name = (path, ".", "forward") if is_module else path.rpartition(".")',
        "    part = model.get_submodule(owner)",
        f"    setattr(part, name, torch.compile(getattr(part, name), {arguments}))",
    ]
