"""The caller's own functions, which take the place of parts of a trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx


@dataclass(frozen=True)
class Hooks:
    lower: Callable[[fx.GraphModule, list[Tensor]], Callable[..., Any]] | None = None
    reference: Callable[[fx.GraphModule, Sequence[Tensor]], Any] | None = None
    compare: Callable[[Any, Any, list[str]], tuple[Any, Any]] | None = None
    builds_on_each_run: bool = False  # so a second run costs as much as a second trial
