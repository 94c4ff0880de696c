"""The caller's own `run_a` and `compare_fn`, in place of the reference and the rule."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trt_minimize.compare import Rule, compare
from trt_minimize.errors import InputError, summarize
from trt_minimize.graph.exact import exactly
from trt_minimize.graph.ir import Graph, to_module
from trt_minimize.graph.program import Program, Reader, boxed
from trt_minimize.judge.reference import Reference
from trt_minimize.outcome import Gap


def run_reference(run_a: Callable[..., Any], program: Program, graph: Graph, read: Reader) -> dict[str, Any]:
    module = to_module(graph, {name: read(name) for name in graph.constants}, unwrap=True)
    try:
        with exactly():
            results = run_a(module, list(map(program.unboxed(read), graph.inputs)))
        results = results if isinstance(results, tuple | list) else [results]
        return dict(zip(graph.outputs, map(boxed, results), strict=True))
    except Exception as error:
        raise InputError(f"run_a raised {summarize(error)}") from error


def ask_compare_fn(
    compare_fn: Callable[..., Any], reference: Reference, labels: list[str], got: Mapping[str, Any]
) -> Gap:
    a, b = (tuple(side[label] for label in labels) for side in (reference.results, got))
    try:
        score, ok = compare_fn(a[0] if len(a) == 1 else a, b[0] if len(b) == 1 else b, [*map(reference.name, labels)])
        return Gap(bool(ok), "compare_fn", float(score) if math.isfinite(score) else None)
    except Exception as error:
        for expected, found in zip(a, b, strict=True):
            if (gap := compare(expected, found, Rule())).misshapen:
                return gap
        raise InputError(f"compare_fn must return (score, ok), but the call ended in {summarize(error)}") from error
