"""Whether a reproducer shows the fault that it was written for, going by what it prints."""

from trt_minimize.outcome import Status, signature

_MARK = "FAULT: "


def fault_in(printed: str) -> str:
    """What a script says of its fault, or "" if it has found none."""
    return printed[printed.find(_MARK) :] if _MARK in printed else ""


def symptom_of(said: str) -> str:
    """The part of a script's words that stays the same while its case shrinks."""
    said = said.removeprefix(_MARK)
    return said.partition(":")[0] if not said or said.startswith("wrong") else signature(Status.ERROR.value, said)


def is_like(symptom: str | None, in_hunt: Status, said: str) -> bool:
    """Whether a new process has the same kind of failure, and not another, such as a file that its plug-in misses."""
    shown = symptom_of(said)
    if in_hunt is Status.MISMATCH and not shown.startswith("wrong"):
        return False
    if symptom is None or symptom in (Status.CRASH.value, Status.TIMEOUT.value):
        return True
    words = 1 if symptom.startswith("wrong") else 2  # of an error, up to the type of the exception
    return shown.split()[:words] == symptom.split()[:words]
