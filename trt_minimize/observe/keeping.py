"""Entering calls in a record. The first ones are kept on disk, and those that went wrong."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.observe.journal import Journal, Miss, Record
from trt_minimize.observe.values import size_of, snapshot
from trt_minimize.outcome import Gap, Outcome, averaged, worst

Inputs = Sequence[Any]  # flat
Results = dict[str, Tensor]  # labelled as "output 0" and "input 3"


@dataclass
class LiveCall:
    number: int
    inputs: Inputs  # the script's own
    before: Inputs  # with a copy of each that the call may write to
    record: Record
    arguments: Any  # `before` as the record's graph takes it, or None if that graph does not fit
    sample: str | None = None  # the file of `arguments`


def begin(journal: Journal, call: LiveCall) -> None:
    """The first calls are kept before they are made, in case the process dies in one."""
    record = call.record
    if record.id[1] != os.getpid():  # a forked child starts a record of its own
        vars(record).update(vars(record.sibling()))
    if record.judged == len(record.samples) < journal.max_calls:  # state carries over, so none may be left out
        record.running = True
        _keep(journal, call)
        journal.write(record)


def withdraw(journal: Journal, call: LiveCall) -> None:
    """The call does not belong in its record after all."""
    if call.sample:
        call.record.samples.remove(call.sample)
        (journal.folder / call.sample).unlink()
        journal.spent -= size_of(call.arguments)
    call.sample, call.record.running = None, False
    journal.write(call.record)


def add_match(journal: Journal, record: Record, gaps: Mapping[str, Gap]) -> None:
    _count(record, gaps)
    if gaps:
        record.worst = worst([*gaps.values(), *filter(None, [record.worst])])
    journal.write(record)


def is_news(journal: Journal, record: Record, outcome: Outcome) -> bool:
    """Whether a miss is one of the first, or is worse than all before it."""

    def severity(each: Outcome) -> tuple[bool, tuple[bool, float]]:
        return each.status.broke, each.gap.severity if each.gap else (True, 0.0)

    known = [severity(miss.outcome) for miss in record.misses]
    return len(known) < journal.max_calls or severity(outcome) > max(known)


def add_miss(journal: Journal, call: LiveCall, miss: Miss, gaps: Mapping[str, Gap]) -> None:
    record = call.record
    _count(record, gaps)
    if is_news(journal, record, miss.outcome):
        _keep(journal, call, beyond_limit=not record.misses)
        record.misses.append(replace(miss, sample=call.sample))
    record.missed += 1
    journal.write(record)


def add_proven(journal: Journal, record: Record, miss: Miss) -> None:
    """A miss whose cause is known needs no inputs."""
    record.proven += 1
    if sum(each.proven for each in record.misses) < journal.max_calls:
        record.misses.append(miss)
    journal.write(record)


def _count(record: Record, gaps: Mapping[str, Gap]) -> None:
    record.judged, record.running = record.judged + 1, False
    for gap in (gap for gap in gaps.values() if gap.weight):
        earlier = record.means.get(gap.metric)
        record.means[gap.metric] = averaged([earlier, gap]) if earlier else gap


def _keep(journal: Journal, call: LiveCall, beyond_limit: bool = False) -> None:
    record, size = call.record, size_of(call.arguments)
    if call.sample or call.arguments is None or record.model is None:
        return
    if journal.spent + size > journal.max_bytes and not beyond_limit:
        return
    folder = journal.folder / "calls-{}-{}".format(*record.id)
    earlier = sum(Path(each).name.startswith(f"call-{call.number}.") for each in record.samples)
    name = f"call-{call.number}.{earlier + 1}.pt" if earlier else f"call-{call.number}.pt"
    with journal.guarding(record.build.label, needed=journal.keeps_all):
        folder.mkdir(exist_ok=True)
        with journal.storing(folder / name) as path:
            torch.save(snapshot(call.arguments), path)
        journal.spent += size
        record.samples.append(sample := f"{folder.name}/{name}")
        call.sample = sample
