"""The min, opt and max of every dynamic dimension."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from trt_minimize.errors import InputError, unknown
from trt_minimize.graph.capture import Capture
from trt_minimize.graph.program import Bounds
from trt_minimize.graph.resizing import Axis
from trt_minimize.settings import Profile, Shape


def sizes(example: Any) -> list[Any]:
    """A traced tensor's sizes: ints, and sympy expressions where they are symbolic."""
    if not isinstance(example, Tensor):
        return []
    exprs = [size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape]
    return [size if getattr(size, "free_symbols", None) else int(size) for size in exprs]


def show(shape: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor of `shape`, filled by repeating or cropping `tensor`, so that its values stay valid."""
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor.clone()


def opt_shape(shape: Sequence[int], dynamic: Mapping[int, Bounds]) -> list[int]:
    return [dynamic[dim][1] if dim in dynamic else size for dim, size in enumerate(shape)]


def _linear(size: Any, symbol: Any) -> tuple[int, int]:
    """Export allows only `a * symbol + b` in an input. This gives `a` and `b`."""
    offset = int(size.subs(symbol, 0))
    return int(size.subs(symbol, 1)) - offset, offset


class Symbols:
    """The symbolic sizes of a model's inputs: checks each sample against them and settles their ranges."""

    def __init__(self, model: Capture, profile: Profile) -> None:
        self._shapes = {name: sizes(model.examples[name]) for name in model.graph.inputs if name not in model.state}
        self._ranges = model.ranges
        self._seen: list[dict[Any, int]] = []
        for name in profile.keys() - self._shapes.keys():
            raise unknown("input in --profile", name, self._shapes)
        # The sizes that --profile gives to the symbols at its min, its opt and its max.
        self._asked = [self._solve({n: p[corner] for n, p in profile.items()}, "--profile") for corner in range(3)]
        self._evaluate = cache(self._evaluate_uncached)

    def admit(self, sample: str, inputs: Mapping[str, Any]) -> None:
        solved = self._solve({name: tuple(getattr(inputs[name], "shape", ())) for name in self._shapes}, sample)
        low, _, high = self._asked
        for symbol in low:
            if not low[symbol] <= solved[symbol] <= high[symbol]:
                raise InputError(
                    f"{sample} has a size of {solved[symbol]}, outside --profile's {low[symbol]} to {high[symbol]}."
                )
        self._seen.append(solved)

    def bounds(self, example: Any) -> dict[int, Bounds]:
        """The bounds of each dynamic dimension of a value. Call it after the last `admit`."""
        symbolic = ((dim, size) for dim, size in enumerate(sizes(example)) if not isinstance(size, int))
        return {dim: bounds for dim, size in symbolic if (bounds := self._evaluate(size))}

    def axes(self) -> tuple[Axis, ...]:
        """Call it after the last `admit`."""
        dims = defaultdict(list)
        for name, shape in self._shapes.items():
            for dim, size in enumerate(shape):
                if not isinstance(size, int) and len(size.free_symbols) == 1:
                    (symbol,) = size.free_symbols
                    dims[symbol].append((name, dim, *_linear(size, symbol)))
        return tuple(axis for symbol in dims if (axis := self._axis(symbol, dims[symbol])).low < axis.high)

    def _axis(self, symbol: Any, dims: list[tuple[str, int, int, int]]) -> Axis:
        (low, _, high), seen = self._profile(symbol), tuple(sample[symbol] for sample in self._seen)
        if symbol in self._asked[0]:
            return Axis(tuple(dims), low, high, True, seen)
        known = self._ranges.get(symbol)
        low = min(max(low, int(known.lower) if known else 1), *seen)
        return Axis(tuple(dims), low, high, self._range(symbol)[1] is not None, seen)

    def depends_on_data(self, example: Any) -> bool:
        return any(
            not isinstance(size, int) and not size.free_symbols <= self._seen[0].keys() for size in sizes(example)
        )

    def _evaluate_uncached(self, size: Any) -> Bounds | None:
        if not size.free_symbols <= self._seen[0].keys():
            return None
        profile = {symbol: self._profile(symbol) for symbol in size.free_symbols}
        corners = [int(size.subs({symbol: at[corner] for symbol, at in profile.items()})) for corner in range(3)]
        low, high = min(corners), max(corners)
        return (low, corners[1], high) if low < high else None

    def _profile(self, symbol: Any) -> Bounds:
        """--profile if it speaks, else the exported range, else what the samples span."""
        seen = sorted(sample[symbol] for sample in self._seen)
        if symbol in self._asked[0]:
            low, opt, high = (corner[symbol] for corner in self._asked)
        else:
            low, limit = self._range(symbol)
            opt, high = seen[len(seen) // 2], max(seen[-1], low + 1) if limit is None else limit
        return low, min(max(opt, 2), high), high  # export takes an example size of 1 for a fixed one

    def _range(self, symbol: Any) -> tuple[int, int | None]:
        if (known := self._ranges.get(symbol)) is None:
            return 1, None
        low = int(known.lower)  # export reasons as if sizes were 2 or more, and accepts 1 all the same
        return 1 if low <= 2 else low, int(known.upper) if known.upper.is_Integer else None

    def _solve(self, shapes: Mapping[str, Shape], source: str) -> dict[Any, int]:
        solved: dict[Any, int] = {}
        for name, given in shapes.items():
            expected = self._shapes[name]
            if len(given) != len(expected) or not all(map(partial(self._fits, solved), expected, given)):
                symbols = sorted({s for size in expected for s in getattr(size, "free_symbols", ())}, key=str)
                raise InputError(
                    f"{source}: input {name!r} has the wrong shape.\n"
                    f"expected {show(expected)}{''.join(self._describe(symbol, solved) for symbol in symbols)}\n"
                    f"given    {show(given)}"
                )
        return solved

    def _fits(self, solved: dict[Any, int], size: Any, given: int) -> bool:
        if isinstance(size, int):
            return size == given
        size = size.subs(solved)
        if len(size.free_symbols) != 1:
            return bool(size.free_symbols) or bool(size == given)
        (symbol,) = size.free_symbols
        factor, offset = _linear(size, symbol)
        value, rest = divmod(given - offset, factor)
        low, high = self._range(symbol)
        if rest or value < low or (high is not None and value > high):
            return False
        solved[symbol] = value
        return True

    def _describe(self, symbol: Any, solved: Mapping[Any, int]) -> str:
        low, high = self._range(symbol)
        if symbol in solved:
            return f", {symbol} = {solved[symbol]}"
        return f", {symbol} >= {low}" if high is None else f", {low} <= {symbol} <= {high}"
