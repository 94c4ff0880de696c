"""A verified fix in terms that need nothing of this package: compile options, plain PyTorch, or ModelOpt's own."""

import glob
import inspect
import pprint
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trt_minimize.diagnose.faults import Inquiry
from trt_minimize.frontend import mixed
from trt_minimize.graph.program import Program
from trt_minimize.outcome import Outcome, Status
from trt_minimize.report.model import Changes
from trt_minimize.runtime.hybrid import variant_of
from trt_minimize.settings import Variant
from trt_minimize.trial.context import Context
from trt_minimize.trial.direct import whole


def start_recipe(inquiry: Inquiry, changes: Changes) -> Callable[[], str]:
    """Start the user's own build with the recipe for `changes`. The result gives the code, or "" if it misses."""
    oracle = inquiry.searches[0].oracle
    program, saved = oracle.program, oracle.context.case.saved
    if changes == Changes(options=changes.options) and inquiry.traits.call:
        answer = oracle.whole(variant=variant_of(program, changes))
        options = inquiry.traits.environment["compile_options"] | changes.options
        arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
        code = inquiry.traits.call.format(arguments)
        return lambda: code if answer.result().status is Status.MATCH else ""

    if changes.unquantized_nodes:  # the graph without those nodes is the very one that ModelOpt then exports
        quantizers = modules_of(program, changes.unquantized_nodes)
        return lambda: _modelopt_code(quantizers) if all(name.endswith("_quantizer") for name in quantizers) else ""

    modules = outermost(modules_of(program, changes.fp32_nodes))
    if (
        changes == Changes(changes.options, fp32_nodes=changes.fp32_nodes)
        and modules
        and saved.module
        and saved.cast
        and "" not in modules
    ):
        # A module's result may be too large for the narrow dtype, and then it must stay wide.
        added, dtypes = variant_of(program, changes).options, (saved.cast, torch.float32)
        build = partial(oracle.verdict.submit, _mixed, tuple(modules), added)
        build(dtypes[0])
        matching = (each for each in dtypes if build(each).result().status is Status.MATCH)
        return lambda: next((_mixed_code(modules, added, dtypes[0], each) for each in matching), "")
    return lambda: ""


def _modelopt_code(quantizers: list[str]) -> str:
    listed = "".join(f"    {glob.escape(name)!r},\n" for name in quantizers)
    return f"""unquantized = [\n{listed}]
# Add this to the configuration that you give to mtq.quantize:
disabled = [{{"quantizer_name": name, "enable": False}} for name in unquantized]
config = {{**config, "quant_cfg": [*config["quant_cfg"], *disabled]}}"""


def modules_of(program: Program, names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(program.origins[name].module for name in names))


def outermost(paths: list[str]) -> list[str]:
    return [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]


def _mixed(context: Context, modules: tuple[str, ...], options: Any, output_dtype: torch.dtype) -> Outcome:
    """The user's module under `mixed_precision`, built and called as they would."""
    saved = replace(context.case.saved, in_fp32=modules, output_dtype=output_dtype)
    return whole(replace(context, case=replace(context.case, saved=saved)), Variant(options))


def _mixed_code(modules: list[str], options: Any, dtype: torch.dtype, output_dtype: torch.dtype) -> str:
    source = inspect.getsource(mixed).partition("\n\n")[2]
    listed = pprint.pformat(modules, width=100, compact=True)
    lines = [f"in_fp32 = {listed}", f"model = mixed_precision(model, {dtype}, in_fp32, {output_dtype})"]
    return "\n".join([source, "", *lines, *(f"# Compile it with {key}={value!r}." for key, value in options)])
