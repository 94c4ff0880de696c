"""Making a real call, and comparing it with PyTorch on copies of its inputs."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from trt_minimize.compare import Rule, compare
from trt_minimize.errors import Inconclusive, InputError
from trt_minimize.executor.reply import OutOfMemory, failure
from trt_minimize.frontend.results import labelled, outputs_among
from trt_minimize.graph.layout import gpus_in_use, identical, is_plain, storage_of
from trt_minimize.judge.spread import compare_spread, names_random, random_among
from trt_minimize.observe import keeping
from trt_minimize.observe.frames import step_here, this_thread, unobserved
from trt_minimize.observe.journal import BuildRequest, Journal, Miss, Record, Step
from trt_minimize.observe.judging import Again, LiveCriteria, is_evidence
from trt_minimize.observe.keeping import Inputs, LiveCall, Results
from trt_minimize.observe.overwrites import Overwrites, Report
from trt_minimize.outcome import Gap, Outcome, Status, worst
from trt_minimize.torch_private import pytree, saving_nothing_for_backward, stops_recomputation

_ALL_NAN = "PyTorch itself gives only NaN in every call, so a match shows nothing."
_CHANGED_INPUT = "It leaves another value in an input than PyTorch does."


class Watch(ABC):
    """One build. What goes wrong in judging it is noted in the journal, and never reaches the script."""

    criteria: LiveCriteria
    guards_outputs = False  # the build itself raises when a result that it has overwritten is read
    draws: bool | None = None  # whether PyTorch draws random numbers in it, once that is known

    def __init__(self, journal: Journal, build: BuildRequest) -> None:
        self.journal, self.build = journal, build
        self._lock, self._overwrites = threading.RLock(), Overwrites()

    @abstractmethod
    def copies(self, inputs: Inputs) -> Inputs:
        """With a copy of each input that a call may write to."""

    @abstractmethod
    def reference(self, inputs: Inputs) -> Any:
        """The result that is expected. It writes to `inputs` as the user's code does."""

    @abstractmethod
    def place(self, inputs: Inputs, before: Inputs, failed: bool) -> tuple[Record, Any]:
        """The `record` and the `arguments` of a call."""

    @abstractmethod
    def suspect(self, call: LiveCall, expected: Results) -> tuple[Step | None, bool]:
        """What sets a call that went wrong apart from a fresh build's, and whether that is shown to be the cause."""

    def reference_from_here(self) -> Callable[[], Callable[[Inputs], Any]]:
        """Each call of the result gives a `reference` whose own state is as it is now."""
        return lambda: self.reference

    def in_pytorch(self, inputs: Inputs) -> Any:
        """What the script gets when the build cannot give it anything."""
        return self.reference(inputs)

    def finish(self, inputs: Inputs) -> None:  # noqa: B027
        """Read whatever the real call has left outside its result."""

    def results(self, leaves: list[Any], inputs: Inputs, before: Inputs, expected: Results) -> Results:
        """What the real call, which returned `leaves`, has given."""
        return _results(leaves, inputs, before, expected)

    def gaps(self, call: LiveCall, expected: Results, got: Results, again: Again) -> dict[str, Gap]:
        return self.criteria.gaps(expected, got, call.before, again)

    def is_state(self, expected: Tensor) -> bool:
        """Whether PyTorch too overwrites this result in later calls."""
        return False

    def can_judge(self, inputs: Inputs) -> bool:
        """Whether a call on these inputs is the script's own, and computes something now."""
        is_fake = any(isinstance(x, fx.Proxy) or type(x).__name__ in ("FakeTensor", "FunctionalTensor") for x in inputs)
        if this_thread.unobserved or is_fake or torch.jit.is_tracing():
            return False
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            said = f"The script captured {self.build.label} in a CUDA graph. Its replays were not judged."
            self.journal.unjudged(said)
            return False
        return True

    def call(self, real: Callable[[], Any], inputs: Inputs, number: int) -> tuple[Any, LiveCall | None]:
        """Returns what the script gets, and the call if it matched."""
        call = matched = None
        with unobserved():
            with self._bookkeeping():
                before, random_state = self.copies(inputs), [] if self.draws is False else _random_state()
                held = self._overwrites.before_call([x for x in inputs if is_plain(x)])
                keeping.begin(
                    self.journal, begun := LiveCall(number, inputs, before, *self.place(inputs, before, False))
                )
                call = begun
            if call is None:
                return real(), None
            try:
                leaves, layout, own = self._make(real, inputs)
            except Exception as error:
                return self._instead(call, error), None
            with self._bookkeeping():
                call.record.running = False
                self.finish(inputs)
                self._overwrites.after_call(held, lambda *seen: self._overwritten(call, *seen))
                again = partial(self._repeating, self.reference_from_here(), before, random_state)
                expected = self._expected(self.reference, self.copies(before), before, random_state)
                got = self.results(leaves, inputs, before, expected)
                matched = call if self._judge(call, expected, got, again) else None
                state = {storage_of(x) for each, x in got.items() if each in expected and self.is_state(expected[each])}
                handed_over = self._overwrites.handed_over([leaves[at] for at in own], number, state)
                for at, tensor in zip(own, handed_over, strict=True):
                    leaves[at] = tensor
        return pytree.tree_unflatten(leaves, layout), matched

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        with self._lock, self.journal.guarding(self.build.label), torch.no_grad():
            yield

    def _make(self, real: Callable[[], Any], inputs: Inputs) -> tuple[list[Any], Any, list[int]]:
        """The flat results, their layout, and which of them are new views that only we refer to."""
        leaves, layout = pytree.tree_flatten(real())
        if self.build.device == "cuda":
            torch.cuda.synchronize()
        given = {storage_of(x) for x in inputs if is_plain(x)}
        new = (at for at, x in enumerate(leaves) if is_plain(x) and not x.requires_grad and storage_of(x) not in given)
        own = [] if self.guards_outputs else [at for at in new if sum(leaves[at] is x for x in leaves) == 1]
        for at in own:
            attributes, leaves[at] = vars(leaves[at]), leaves[at].detach()
            vars(leaves[at]).update(attributes)
        return leaves, layout, own

    def _expected(
        self, reference: Callable[[Inputs], Any], inputs: Inputs, before: Inputs, random_state: list[Tensor]
    ) -> Results:
        """With the random numbers that the real call had, and without using up any of the script's."""
        with torch.random.fork_rng(gpus_in_use(), enabled=bool(random_state)), unobserved(uncompiled=True):
            for restore, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), random_state, strict=False):
                restore(state)
            with saving_nothing_for_backward():
                outputs = reference(inputs)
            if random_state and self.draws is None:
                self.draws = not all(map(torch.equal, random_state, _random_state()))
        return _results(outputs, inputs, before, {})

    def _repeating(
        self,
        references: Callable[[], Callable[[Inputs], Any]],
        before: Inputs,
        random_state: list[Tensor],
        reseeded: list[Tensor] | None = None,
    ) -> Callable[[], Results]:
        return partial(self._expected, references(), self.copies(before), before, reseeded or random_state)

    def _judge(self, call: LiveCall, expected: Results, got: Results, again: Again) -> bool:
        gaps = self.gaps(call, expected, got, again)
        if self.draws and not all(gap.ok for gap in gaps.values()):
            gaps = self._without_random(call, expected, got, again)
        wrong = [label for label, gap in gaps.items() if not gap.ok]
        if not wrong and not (call.record.judged or is_evidence(expected)):
            keeping.withdraw(self.journal, call)
            call.record.refusal = Inconclusive(_ALL_NAN)
            self.journal.write(call.record)
        elif not wrong:
            call.record.refusal = None
            keeping.add_match(self.journal, call.record, gaps)
        else:
            said = _CHANGED_INPUT if wrong[0].startswith("input") else ""
            self._missed(call, Outcome(Status.MISMATCH, worst(list(gaps.values())), said), gaps, expected)
        return not wrong

    def _without_random(self, call: LiveCall, expected: Results, got: Results, again: Again) -> dict[str, Gap]:
        """The build may draw other numbers than PyTorch. The results that do not depend on them give the verdict."""
        random = frozenset[str]()
        for _ in range(2):  # a choice may come out the same by chance
            reseeded = [torch.Generator().manual_seed(secrets.randbits(32)).get_state()]
            reseeded += (torch.Generator("cuda").manual_seed(secrets.randbits(32)).get_state() for _ in gpus_in_use())
            random |= random_among(expected, again(reseeded)(), Rule())
        if random.issuperset(outputs_among(expected)):
            keeping.withdraw(self.journal, call)
            raise Inconclusive("it draws random numbers, and the build draws other ones than PyTorch.")
        if random and (note := names_random(random)) not in call.record.notes:
            call.record.notes.append(note)
        steady, own = ({label: x for label, x in each.items() if label not in random} for each in (expected, got))
        gaps = self.gaps(call, steady, own, again)
        return gaps | {label: compare_spread(expected[label], got.get(label)) for label in random}

    def _missed(self, call: LiveCall, outcome: Outcome, gaps: dict[str, Gap], expected: Results) -> None:
        miss = Miss(call.number, outcome)
        if keeping.is_news(self.journal, call.record, outcome):
            record, arguments = self.place(call.inputs, call.before, True)
            if record is not call.record:
                keeping.withdraw(self.journal, call)
            call.record, call.arguments = record, arguments
            step, proven = self.suspect(call, expected)
            miss = replace(miss, step=step, proven=proven)
        keeping.add_miss(self.journal, call, miss, gaps)

    def _instead(self, call: LiveCall, error: Exception) -> Any:
        """The build raised. If PyTorch does not, that is a finding, and the script goes on with PyTorch's result."""
        try:
            if stops_recomputation(error):
                raise error
            if (outcome := failure(error)).status is not Status.CRASH:
                with torch.no_grad():
                    for tensor, value in zip(call.inputs, call.before, strict=True):
                        if tensor is not value and not identical(tensor, value):
                            tensor.copy_(value)
                with unobserved(uncompiled=True):
                    results = self.in_pytorch(call.inputs)
        except Exception as refusal:
            with self._bookkeeping():
                keeping.withdraw(self.journal, call)
                if isinstance(refusal, OutOfMemory):
                    raise
            raise error from None
        with self._bookkeeping():
            if outcome.status is Status.CRASH:  # the GPU is lost, and with it every tensor
                call.arguments = None
                keeping.add_miss(self.journal, call, Miss(call.number, outcome), {})
            else:
                self._missed(call, outcome, {}, labelled(results))
        if outcome.status is Status.CRASH:
            raise error
        return results

    def _overwritten(self, call: LiveCall, earlier: int, was: Tensor, now: Tensor) -> Report:
        record = call.record
        said = f"Call {call.number} overwrote the result of call {earlier}, which the script still held."
        outcome = Outcome(Status.MISMATCH, replace(compare(was, now, Rule(was.dtype)), ok=False))
        miss = Miss(call.number, outcome, step=step_here("overwritten_output", said), proven=True)

        def report(counts: bool) -> None:
            with self._bookkeeping():
                record.misses[:] = (each for each in record.misses if each is not miss)
                if counts:
                    keeping.add_proven(self.journal, record, miss)
                else:
                    self.journal.write(record)

        return report


def build_failed(journal: Journal, record: Record, error: BaseException, call: int, sample: str | None) -> None:
    """Raises `error` again if memory or disk ran out, which is no fault of the build."""
    try:
        if isinstance(error, InputError | Inconclusive):
            record.refusal = error
        else:
            record.misses.append(Miss(call, failure(error), sample, step=record.step))
    except (OutOfMemory, Inconclusive):
        raise error from None
    finally:
        record.running = False
        with journal.guarding(record.build.label):
            journal.write(record)


def _results(outputs: Any, inputs: Inputs, before: Inputs, also: Results) -> Results:
    """The outputs, and each input that has changed or is in `also`."""
    found = labelled(outputs)
    for at, (now, was) in enumerate(zip(inputs, before, strict=True)):
        if now is not was and (f"input {at}" in also or not identical(now, was)):
            found[f"input {at}"] = now
    return found


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus_in_use())]
