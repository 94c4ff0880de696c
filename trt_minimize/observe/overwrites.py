"""Noticing that a call overwrites the result of an earlier one, which the script still holds.

Only memory that the build itself keeps can be overwritten. The script gets such a result under a storage of its own,
whose end shows when the script lets go. A loop holds its last result until the variable is assigned again, so an
overwritten result counts only if it is held until the next call, or for as long as the result that overwrote it.
"""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trt_minimize.graph.layout import identical, storage_of
from trt_minimize.observe.frames import script_lines
from trt_minimize.torch_private import tensors_sharing

_MOST_HELD = 16

Report = Callable[[bool], None]  # says that an overwrite counts, or takes that back
Moment = tuple[int, list[tuple[str, int]]]  # the calls so far, and the script's line


@dataclass(eq=False)
class _Held:
    tensor: Tensor
    call: int
    released: Moment | None = None
    overwritten: tuple[int, Report] | None = None  # after how many calls
    overwrote: list["_Held"] = field(default_factory=list)


class Overwrites:
    def __init__(self) -> None:
        self._calls = 0
        self._held: deque[_Held] = deque(maxlen=_MOST_HELD)
        self._just_overwritten: list[_Held] = []

    def before_call(self, inputs: Collection[Tensor]) -> list[tuple[_Held, Tensor]]:
        self._calls += 1
        given = {tensor.data_ptr() for tensor in inputs} if self._held else set()
        held = (each for each in self._held if not (each.released or each.overwritten))
        return [(each, each.tensor.clone()) for each in held if each.tensor.data_ptr() not in given]

    def after_call(self, before: list[tuple[_Held, Tensor]], reporter: Callable[[int, Tensor, Tensor], Report]) -> None:
        """`reporter` is given the number of the earlier call, and its result as it was and as it is."""
        self._just_overwritten = []
        for held, value in before:
            if not held.released and not identical(held.tensor, value):
                held.overwritten = self._calls, (report := reporter(held.call, value, held.tensor))
                self._just_overwritten.append(held)
                report(True)

    def handed_over(self, results: list[Tensor], call: int, shared: Collection[Hashable]) -> list[Tensor]:
        """`results` are views that nothing else refers to. In PyTorch too, the storages `shared` may change."""
        storages, given = [storage_of(each) for each in results], []
        for tensor, storage in zip(results, storages, strict=True):
            if tensor.numel() and storage not in shared and tensors_sharing(tensor) > storages.count(storage):
                self._held.append(held := _Held(tensor, call, overwrote=self._just_overwritten))
                tensor = torch.from_dlpack(tensor)
                weakref.finalize(tensor.untyped_storage(), self._release, held).atexit = False
            given.append(tensor)
        return given

    def _release(self, held: _Held) -> None:
        held.released = now = self._calls, script_lines()[:1]
        if held.overwritten and held.overwritten[0] == self._calls:
            newer = (each for each in self._held if held in each.overwrote)
            held.overwritten[1](all(each.released for each in newer))
        for earlier in held.overwrote:
            if earlier.overwritten and earlier.released == now:
                earlier.overwritten[1](True)
        held.overwrote = []
