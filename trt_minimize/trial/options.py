"""Which of the user's compile options a failure needs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.problem import NodeSet
from trt_minimize.search.shrink import drop_each
from trt_minimize.settings import Variant

Defaults = tuple[tuple[str, Any], ...]


def needed_options(defaults: Defaults, build: Callable[[Variant], Future[Outcome]], failure: Outcome) -> Defaults:
    """The fewest options with which `build` still fails, each with its default. None, if it fails with the defaults.

    A build that leaves more to PyTorch than the failing one did shows nothing.
    """
    if not defaults or (plain := build(Variant(defaults)).result()).status is not Status.MATCH:
        return ()
    if not failure.status.broke and not plain.left <= failure.left:
        return ()

    def first(sets: Sequence[NodeSet]) -> int | None:
        resets = (tuple(each for at, each in enumerate(defaults) if at not in kept) for kept in sets)
        answers = [build(Variant(reset)) for reset in resets]
        return next((at for at, each in enumerate(answers) if each.result().signature == failure.signature), None)

    return tuple(defaults[at] for at in sorted(drop_each(frozenset(range(len(defaults))), first)))
