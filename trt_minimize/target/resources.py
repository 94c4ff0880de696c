"""What the hunts of one command share."""

from dataclasses import dataclass, field

from trt_minimize.executor.pool import Pool
from trt_minimize.judge.hooks import Hooks
from trt_minimize.output import Guard
from trt_minimize.search.problem import Progress
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog


@dataclass(frozen=True)
class Resources:
    pool: Pool
    progress: Progress = field(default_factory=Progress)
    log: TrialLog = field(default_factory=TrialLog)
    cache: NodeCache = field(default_factory=NodeCache)
    hooks: Hooks = field(default_factory=Hooks)
    guard: Guard = field(default_factory=Guard)
