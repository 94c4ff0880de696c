"""`TensorRTMinimizer` as the command line runs it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from trt_minimize.executor.pool import Pool
from trt_minimize.hooks import Hooks
from trt_minimize.hunt import Hunt
from trt_minimize.minimizer import TensorRTMinimizer
from trt_minimize.search.problem import Progress
from trt_minimize.settings import Settings


class CommandLineMinimizer(TensorRTMinimizer):
    """Its settings are the parsed flags, and its pool is already warm and outlives it."""

    def __init__(self, model: str, inputs: Sequence[Path], settings: Settings, pool: Pool, progress: Progress) -> None:
        super().__init__(model, list(inputs) or None)
        self._prepared = Hunt(self.module, self.sample_input, settings, Hooks(), pool, progress)

    def _hunt(self, *_: object) -> AbstractContextManager[Hunt]:
        return nullcontext(self._prepared)
