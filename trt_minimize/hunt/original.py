"""When the graph as the user has it must be searched too, after the functional one."""

from contextlib import suppress
from functools import cached_property

from trt_minimize.hunt.loading import Loaded
from trt_minimize.search.findings import Findings
from trt_minimize.search.problem import NONE
from trt_minimize.trial.oracles import GraphOracle, OriginalOracle, RebuiltOracle, Searched
from trt_minimize.trial.runner import Runner


class OriginalGraph:
    def __init__(self, ready: Loaded) -> None:
        self._ready, self._prepared, settings = ready, ready.prepared, ready.prepared.settings
        is_default = settings.strategy == "auto" and settings.level == "aten"
        self._may_be_searched = is_default and ready.prepared.quantization != "loss" and ready.takes_any_graph

    def is_needed(self, functional: Searched | None) -> bool:
        """Whether the user's build may fail for a reason that the functional graph does not have."""
        if not (self._may_be_searched and self._ready.whole.result().status.failed):
            return False
        if functional is None:
            return True
        found = functional.findings
        if not (found.matched and found.whole and found.whole.status.failed):
            return False
        return found.alike is False or not found.culprits or self._may_differ(functional.oracle, found)

    def start_verifying(self, functional: GraphOracle, found: Findings) -> None:
        """Beside the functional graph's own verification."""
        if self._may_be_searched and self._may_differ(functional, found):
            with suppress(RuntimeError):
                self.oracle(functional, found).verify(NONE)

    def oracle(self, functional: GraphOracle | None = None, found: Findings | None = None) -> OriginalOracle:
        """It keeps in PyTorch what was `found` in the functional graph. Raises `RuntimeError` if there is none."""
        oracle = OriginalOracle(self._runner, self._ready.runner)
        if functional and found:
            origins = functional.program.origins
            oracle.given = oracle.made_from({origins[name].name for name in functional.names(found.held)})
        return oracle

    def rebuilt(self) -> OriginalOracle:
        return RebuiltOracle(self._runner, self._ready.runner)

    def _may_differ(self, functional: GraphOracle, found: Findings) -> bool:
        if self._prepared.has_effects or found.alike:
            return self._prepared.has_effects
        # Outputs that only drift would have shown a wrong in-place op. A build error or a NaN hides it.
        is_seen = functional.is_users_graph or any(each.drift for each in found.culprits)
        return self._prepared.rewritten or (self._prepared.swapped and not is_seen)

    @cached_property
    def _runner(self) -> Runner:
        return self._ready.runner.on(self._prepared.original())
