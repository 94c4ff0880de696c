"""What every compiler that builds an exported program ahead of time has in common."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from torch.export import ExportedProgram

from trt_minimize.observe import overrides
from trt_minimize.observe.journal import BuildRequest, Record
from trt_minimize.observe.lives import Lives
from trt_minimize.observe.patching import Patches
from trt_minimize.observe.program import ProgramWatch, label_of
from trt_minimize.observe.watch import build_failed


def start(
    patches: Patches, program: ExportedProgram, backend: str, options: Mapping[str, Any], device: str
) -> ProgramWatch:
    journal = patches.journal
    backend, options = overrides.chosen(journal, backend, options)
    return ProgramWatch.of(
        journal, Record(BuildRequest(label_of(program), "export", backend, options, device)), program
    )


def build(patches: Patches, watch: ProgramWatch, make: Callable[[], Any]) -> Any:
    """What `make` gives, or None if it fails. The program is in the journal meanwhile, in case the process dies."""
    journal, record = patches.journal, watch.record
    record.running = True
    with journal.guarding(record.build.label):
        journal.write(record)
    try:
        with patches.building(record) as facts:
            built = make()
    except Exception as error:
        build_failed(journal, record, error, 0, None)
        return None
    watch.floor, record.step = facts.rounding or watch.floor, record.step or facts.step
    record.running = False
    with journal.guarding(record.build.label):
        journal.write(record)
    return built


def build_or_raise(
    patches: Patches, watch: ProgramWatch, make: Callable[[], Any], explaining: Callable[[], Any] = nullcontext
) -> Any:
    """Where nothing can stand in for a build, the script gets its error. The record gets what `explaining` raises."""
    raised: list[Exception] = []

    def attempt() -> Any:
        with explaining():
            try:
                return make()
            except Exception as error:
                raised.append(error)
                raise

    built = build(patches, watch, attempt)
    if raised:
        raise raised[0]
    return built


def module_for(patches: Patches, watch: ProgramWatch, make: Callable[[], Any] | None) -> Any:
    """The module that the script gets. With no `make`, or if that fails, a module of ours stands in for it."""
    lives = patches.shared(Lives)
    module = build(patches, watch, make or (lambda: overrides.for_program(watch)))
    watch.stands_in = module is None or patches.journal.overrides
    if module is None:
        module = watch.new_module()
    lives.follow(module, watch)
    lives.expect_call(watch, module.forward.__wrapped__.__get__(module))
    return module
