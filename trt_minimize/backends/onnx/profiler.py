"""The time that each module of a model takes in the build of its export, by the runtime's own profiler."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from torch import nn

from trt_minimize.backends.base import Runtime
from trt_minimize.frontend.binding import Arguments

if TYPE_CHECKING:  # every hunt imports this module, also without the extra `onnx`
    from trt_minimize.backends.onnx.export import Exported

_times: ContextVar[dict[nn.Module, float] | None] = ContextVar("times", default=None)


@contextmanager
def profiling() -> Iterator[Mapping[nn.Module, float]]:
    """Gives the milliseconds of each module's own nodes, summed over the calls in this block."""
    before = _times.set(times := defaultdict[nn.Module, float](float))
    try:
        yield times
    finally:
        _times.reset(before)


def profile_call(model: nn.Module, exported: "Exported", runtime: Runtime, arguments: Arguments) -> None:
    """It does nothing outside `profiling`. The nodes of a fused layer share its time evenly."""
    if (times := _times.get()) is None:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    nodes = (node for made in exported.made.values() for node in made)
    owners = {node.name: modules[node.module] for node in nodes if node.module in modules}
    for names, ms in runtime.layer_times(exported.feed(arguments)):
        known = [owners[name] for name in names if name in owners]
        for module in known:
            times[module] += ms / len(known)
