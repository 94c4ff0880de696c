"""Entering calls in a record. The first ones are kept on disk, and those that went wrong."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_minimize.compare import worst
from trt_minimize.observe.journal import Journal, Miss, Record
from trt_minimize.observe.values import size_of, snapshot
from trt_minimize.outcome import Gap, Outcome
from trt_minimize.torch_private import pytree

Inputs = Sequence[Any]  # flat
Results = dict[str, Tensor]  # labelled as "output 0" and "input 3"


@dataclass
class Call:
    number: int
    inputs: Inputs  # the script's own
    before: Inputs  # with a copy of each that the call may write to
    record: Record
    arguments: Any  # `before` as the record's graph takes it, or None if that graph does not fit
    sample: str | None = None  # the file of `arguments`


def begin(journal: Journal, call: Call) -> None:
    """The first calls are kept before they are made, in case the process dies in one."""
    record = call.record
    if record.id[1] != os.getpid():  # a forked child starts a record of its own
        vars(record).update(vars(record.sibling()))
    if record.judged == len(record.samples) < journal.max_calls:  # state carries over, so none may be left out
        record.running = True
        _keep(journal, call)
        journal.write(record)


def withdraw(journal: Journal, call: Call) -> None:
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


def add_miss(journal: Journal, call: Call, miss: Miss, gaps: Mapping[str, Gap], got: Results) -> None:
    record = call.record
    _count(record, gaps)
    if is_news(journal, record, miss.outcome):
        _keep(journal, call, beyond_limit=not record.misses)
        miss = replace(miss, sample=call.sample)
        if call.sample and got:
            torch.save(snapshot(_as_saved(got, call)), path := journal.new_file("results", ".pt"))
            miss = replace(miss, results=path.name)
        record.misses.append(miss)
    record.missed += 1
    journal.write(record)


def add_proven(journal: Journal, call: Call, miss: Miss) -> None:
    """A miss whose cause is known needs no inputs."""
    call.record.proven += 1
    if sum(each.proven for each in call.record.misses) < journal.max_calls:
        call.record.misses.append(miss)
    journal.write(call.record)


def _count(record: Record, gaps: Mapping[str, Gap]) -> None:
    record.judged, record.running = record.judged + 1, False
    for gap in (gap for gap in gaps.values() if gap.weight):
        mean = record.means.get(gap.metric) or replace(gap, weight=0)
        weight = mean.weight + gap.weight
        if mean.value is None or gap.value is None:
            record.means[gap.metric] = replace(gap, ok=False, value=None, weight=weight)
        else:
            value = (mean.value * mean.weight + gap.value * gap.weight) / weight
            record.means[gap.metric] = replace(gap, ok=value <= (gap.allowed or 0), value=value, weight=weight)


def _keep(journal: Journal, call: Call, beyond_limit: bool = False) -> None:
    record, size = call.record, size_of(call.arguments)
    if call.sample or call.arguments is None or record.model is None:
        return
    if journal.spent + size > journal.max_bytes and not beyond_limit:
        return
    journal.spent += size
    (folder := journal.folder / "calls-{}-{}".format(*record.id)).mkdir(exist_ok=True)
    earlier = sum(Path(each).name.startswith(f"call-{call.number}.") for each in record.samples)
    name = f"call-{call.number}.{earlier + 1}.pt" if earlier else f"call-{call.number}.pt"
    torch.save(snapshot(call.arguments), folder / name)
    record.samples.append(sample := f"{folder.name}/{name}")
    call.sample = sample


def _as_saved(got: Results, call: Call) -> Results:
    """With each input numbered by its place among the saved arguments."""
    places = {id(leaf): at for at, leaf in enumerate(pytree.tree_leaves(call.arguments))}
    renamed = {f"input {at}": f"input {places.get(id(leaf))}" for at, leaf in enumerate(call.before)}
    return {renamed.get(label, label): tensor for label, tensor in got.items()}
