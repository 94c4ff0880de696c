"""Prims -> a `FusionDefinition`. The table is all that we know of nvFuser, and a GPU test holds each entry to ATen."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from trt_minimize.graph.functional import decompositions
from trt_minimize.graph.ir import op_name
from trt_minimize.torch_private import prim_decompositions, pytree

_POINTWISE = """abs acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 isfinite lgamma log
log10 log1p log2 neg reciprocal rsqrt sin sinh sqrt tan tanh bitwise_not add atan2 bitwise_and
bitwise_or bitwise_xor div eq ge gt le lt maximum minimum mul ne pow sub where""".split()  # noqa: SIM905
_ROUNDING = ("ceil", "floor", "round", "trunc")
_REDUCTIONS = {"sum": "sum", "amax": "max", "amin": "min"}
_RESHAPES = (
    "prims.reshape",
    "prims.collapse_view",
    "prims.split_dim",
    "prims.squeeze",
    "aten.view",
    "aten._unsafe_view",
)
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
_MOST_DIMS = 8


def _pointwise(name: str) -> Callable[..., Any]:
    return lambda fd, _, *args: getattr(fd.ops, name)(*(_operand(fd, each) for each in args))


def _reduction(name: str) -> Callable[..., Any]:
    return lambda fd, out, x, dims, **_: getattr(fd.ops, name)(_wide(fd, x, out), dims=list(dims)) if dims else x


def _rounding(name: str) -> Callable[..., Any]:
    return lambda fd, out, x: getattr(fd.ops, name)(_wide(fd, x, out)) if out.is_floating_point() else x


def _wide(fd: Any, x: Any, out: Tensor) -> Any:
    """nvFuser promotes the operands of most pointwise ops by itself. It has no arithmetic in half precision."""
    return fd.ops.cast(x, _dtype(torch.float32)) if out.dtype in (torch.float16, torch.bfloat16) else x


# Each takes the definition, the result as it was traced, and the op's own arguments. Its result is cast afterwards.
VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_RESHAPES, lambda fd, out, x, *_: fd.ops.reshape(x, list(out.shape))),
    "prims.broadcast_in_dim": lambda fd, _, x, shape, dims: fd.ops.broadcast_in_dim(x, list(shape), list(dims)),
    "prims.transpose": lambda fd, _, x, order: fd.ops.permute(x, list(order)),
    "prims.view_of": lambda fd, _, x: x,
    "prims.clone": lambda fd, _, x, **__: x,
}
TABLE: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **{f"prims.{name}": _pointwise(name) for name in _POINTWISE},
    **{f"prims.{name}": _rounding(name) for name in _ROUNDING},
    **{f"prims.{name}": _reduction(theirs) for name, theirs in _REDUCTIONS.items()},
    "prims.var": lambda fd, out, x, dims, less, **_: fd.ops.var(_wide(fd, x, out), list(dims), int(less)),
    "prims.convert_element_type": lambda fd, _, x, dtype: x,
    "aten.scalar_tensor": lambda fd, out, value, **_: fd.ops.full([], _operand(fd, value), _dtype(out.dtype)),
}


def pieces(node: fx.Node) -> list[str] | None:
    """The ops that a node of an exported graph decomposes to, if nvFuser can take them all."""
    if node.op != "call_function" or any("as_strided" in str(user.target) for user in node.users):
        return None
    if node.target is operator.getitem:
        return None if pieces(node.all_input_nodes[0]) is None else []
    if not op_name(node.target).startswith(("aten.", "prims.")) or "val" not in node.meta:
        return None
    try:
        examples = [_example(each.meta["val"]) for each in node.all_input_nodes]

        def call(*values: Any) -> Any:
            given = dict(zip(node.all_input_nodes, values, strict=True))
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            return result if isinstance(result, Tensor) else [result[user.args[1]] for user in node.users]

        traced = to_prims(call, examples)
    except Exception:  # torch has no decomposition for these arguments
        return None
    return [_key(each) for each in _calls(traced)] if is_fusible(traced) and examples else None


def computes(ops: Sequence[str]) -> bool:
    return not VIEWS.keys() >= set(ops)


def to_prims(function: Callable[..., Any], inputs: Sequence[Any]) -> fx.GraphModule:
    """For these shapes. Numbers among the inputs are written into the graph."""
    traced: fx.GraphModule = make_fx(function, _decompositions(), tracing_mode="fake")(*inputs)
    for node in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        node.replace_all_uses_with(node.all_input_nodes[1])  # a composite op has written to a temporary of its own
        traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


class Fusion(torch.nn.Module):
    """A stretch of ATen nodes. Where nvFuser cannot take it for some inputs, such as empty ones, ATen runs it."""

    def __init__(self, stretch: fx.GraphModule, on_fallback: Callable[[fx.GraphModule], None] = lambda _: None) -> None:
        super().__init__()
        self._stretch, self._on_fallback = stretch, on_fallback

    def forward(self, *inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        layouts = ((x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in inputs)
        if (signature := (self._stretch.code, *layouts)) not in _definitions:
            traced = to_prims(lambda *given: self._stretch(*_with_tensors(inputs, given)), tensors)
            _definitions[signature] = define(traced, tensors) if is_fusible(traced) else None
        if (definition := _definitions[signature]) is None:
            self._on_fallback(self._stretch)
            return self._stretch(*inputs)
        return definition.execute(tensors, device=tensors[0].device)


_definitions: dict[Hashable, Any] = {}


def define(traced: fx.GraphModule, tensors: Sequence[Tensor]) -> Any:
    from nvfuser_direct import FusionDefinition

    with FusionDefinition() as fd:
        inputs = (fd.from_pytorch(tensor, static_sizes=True) for tensor in tensors)
        made = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in _calls(traced):
            (args, kwargs), out = fx.node.map_arg((node.args, node.kwargs), made.__getitem__), node.meta["val"]
            made[node] = fd.ops.cast(TABLE[_key(node)](fd, out, *args, **kwargs), _dtype(out.dtype))
        for node in pytree.tree_leaves(traced.graph.output_node().args):
            fd.add_output(fd.ops.set(made[node]))
    return fd


def is_fusible(traced: fx.GraphModule) -> bool:
    values = (node.meta.get("val") for node in traced.graph.nodes if node.op != "output")
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors or traced.graph.find_nodes(op="get_attr"):
        return False
    return all(map(_fits, tensors)) and all(map(_has_entry, _calls(traced)))


def _fits(x: Tensor) -> bool:
    has_shape = x.numel() > 0 and x.dim() <= _MOST_DIMS
    return x.is_cuda and x.dtype in DTYPES and has_shape


def _has_entry(node: fx.Node) -> bool:
    key, out = _key(node), node.meta.get("val")
    if key not in TABLE or not isinstance(out, Tensor):
        return False
    if key == "prims.var":  # nvFuser takes whole corrections only
        return len(node.args) > 2 and float(node.args[2]).is_integer()  # type: ignore[arg-type]
    if key in _RESHAPES:
        return node.all_input_nodes[0].meta["val"].dtype == out.dtype  # type: ignore[no-any-return]
    return True


def _calls(traced: fx.GraphModule) -> list[fx.Node]:
    return [node for node in traced.graph.nodes if node.op == "call_function"]


def _key(node: fx.Node) -> str:
    return op_name(node.target).rpartition(".")[0]


def _with_tensors(inputs: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    rest = iter(tensors)
    return [next(rest) if isinstance(x, Tensor) else x for x in inputs]


def _example(value: Any) -> Any:
    """A stand-in with the sizes of the example that the graph was exported on. It holds one element."""
    if isinstance(value, Tensor):
        return torch.empty((), dtype=value.dtype, device=value.device).expand([*map(_example, value.shape)])
    return (value.node.hint or 2) if isinstance(value, torch.SymInt) else value


def _operand(fd: Any, value: Any) -> Any:
    return fd.define_scalar(value) if isinstance(value, bool | int | float) else value


def _dtype(dtype: torch.dtype) -> Any:
    from nvfuser_direct.pytorch_utils import torch_dtype_to_nvfuser_dtype

    return torch_dtype_to_nvfuser_dtype(dtype)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Views are decomposed too, but for reshapes: their refs may end in `as_strided`."""
    table = prim_decompositions() | decompositions("core") | decompositions("prims")
    return {op: each for op, each in table.items() if str(op).rpartition(".")[0] not in _RESHAPES}
