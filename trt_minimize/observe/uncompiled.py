"""Which modules of a model are in no compiled graph, as the encoder is when only a decoder's `forward` is compiled."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import nn

from trt_minimize.observe.frames import stack
from trt_minimize.observe.journal import Journal
from trt_minimize.report.wording import folded
from trt_minimize.torch_private import uncompiled_module


class Uncompiled:
    """A module is known by its parameters. Only their ids are kept, so that the script can free them."""

    def __init__(self) -> None:
        self._models: dict[int, tuple[str, dict[str, int]]] = {}
        self._compiled: set[int] = set()

    def see_model(self, owner: Any) -> None:
        """The model is the outermost module that is running now, or else the one that was compiled."""
        running = (frame.f_locals.get("self") for frame in stack() if "self" in frame.f_code.co_varnames[:1])
        if models := [uncompiled_module(each) for each in (owner, *running) if isinstance(each, nn.Module)]:
            weights = {path.replace("_orig_mod.", ""): id(weight) for path, weight in models[-1].named_parameters()}
            self._models[id(models[-1])] = type(models[-1]).__name__, weights

    def see_weights(self, inputs: Iterable[Any]) -> None:
        self._compiled.update(id(x) for x in inputs if isinstance(x, nn.Parameter))

    def report(self, journal: Journal) -> None:
        models, self._models = self._models, {}
        for name, weights in models.values():
            inside = {
                module for path, weight in weights.items() if weight in self._compiled for module in _holding(path)
            }
            left = (path for path, weight in weights.items() if weight not in self._compiled)
            outside = [next((each for each in _holding(path) if each not in inside), "") for path in left]
            if listed := folded(outside, most=8).replace("\n", ", "):
                journal.note(f"These modules of {name} are in no compiled graph, so only PyTorch ran them: {listed}.")


def _holding(path: str) -> list[str]:
    """The modules that hold a parameter, the outermost first."""
    return list(itertools.accumulate(path.split(".")[:-1], "{}.{}".format))
