"""`suite --ray`: each hunt as a Ray task. Ray schedules the tasks, retries them and ships the suite's folder."""

import dataclasses
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from trt_minimize.cli.session import Session
from trt_minimize.config.suite_file import Plan
from trt_minimize.errors import Inconclusive, InputError, Stopped, summarize
from trt_minimize.executor.pool import open_pool
from trt_minimize.report.files import new_folder
from trt_minimize.report.model import Entry, Report
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog

T = TypeVar("T")
_RETRIES = 3
_WAKE_SECONDS = 0.5
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",  # git often ignores the models
}
_IMPATIENT = {"RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "5"}  # or a wrong address takes long


@contextmanager
def connected(address: str, folder: Path) -> Iterator[None]:
    """`folder` becomes the working folder of every task."""
    for name, value in (_ENVIRONMENT | ({} if address == "local" else _IMPATIENT)).items():
        os.environ.setdefault(name, value)
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs Ray, which is not installed.\nInstall it: pip install ray") from error
    ours = signal.getsignal(signal.SIGTERM)
    try:
        shipped = {"working_dir": str(folder), "py_modules": [str(Path(__file__).parents[1])]}
        shipped["excludes"] = [".git", ".venv", "__pycache__"]
        own = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False, **own)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        raise Inconclusive(
            f"The Ray cluster at {address} cannot be reached ({summarize(error, 200)}).\n"
            "Give the head node's HOST:PORT, or `local` for this machine."
        ) from error
    except (RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise Inconclusive(f"Ray cannot start the suite in {folder}: {summarize(error)}") from error
    signal.signal(signal.SIGTERM, ours)  # Ray's own handler would exit without a report
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class _Returned:
    entry: Entry
    outputs: dict[str, bytes]  # the reproducers and the saved fix
    log: str


def hunt_on_ray(session: Session, plans: Sequence[Plan], folder: Path, flags: Mapping[str, Any]) -> list[Entry]:
    """The entries in the order of `plans`, whose paths start with `folder` as the user typed it."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    entries, running = {}, {}
    for plan in plans:
        wanted = {"CPU": 1, "GPU": int(plan.settings.device != "cpu"), **plan.resources}
        if not plan.error and not any(all(node.get(k, 0) >= n for k, n in wanted.items()) for node in nodes):
            plan = replace(plan, error=f"no node of the Ray cluster has {wanted}.\nSet `resources` in the suite.")
        if plan.error:
            entries[plan.name] = Entry(plan.name, error=plan.error)
            continue
        options = {"num_cpus": wanted.pop("CPU"), "num_gpus": wanted.pop("GPU"), "memory": wanted.pop("memory", None)}
        task = ray.remote(_hunt).options(**options, resources=wanted, max_retries=_RETRIES)
        running[task.remote(plan, folder, Path.cwd(), {key: flags[key] for key in ("jobs", "max_memory", "cache")})] = (
            plan
        )
    try:
        with session.stoppable():
            while running:
                session.progress.step("hunting on Ray", len(entries), len(plans))
                for done in ray.wait(list(running), timeout=_WAKE_SECONDS)[0]:
                    plan = running[done]
                    try:
                        entries[plan.name] = _received(ray.get(done), plan, session.log)
                    except (ray.exceptions.RayError, OSError) as error:
                        cause = summarize(getattr(error, "cause", None) or error)
                        entries[plan.name] = _unfinished(plan, f"The hunt was lost on Ray: {cause}")
                    del running[done]
    except Stopped as reason:
        for reference, plan in running.items():
            ray.cancel(reference, force=True)
            entries.setdefault(plan.name, _unfinished(plan, f"{reason} There is no verdict yet."))
    return [entries[plan.name] for plan in plans]


def _unfinished(plan: Plan, message: str) -> Entry:
    return Entry(plan.name, Report(model=plan.model, message=message, finished=False))


def _received(returned: _Returned, plan: Plan, log: TrialLog) -> Entry:
    """Write the task's files where a local hunt would have."""
    log.write(returned.log)
    folders: dict[str, Path] = {}
    for name, data in returned.outputs.items():
        top, _, rest = name.partition("/")
        if rest and plan.settings.repro:
            target = (folders.get(top) or folders.setdefault(top, new_folder(plan.settings.repro, top))) / rest
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
        elif plan.settings.save_fix:
            plan.settings.save_fix.write_bytes(data)
    for culprit in returned.entry.report.culprits if returned.entry.report else ():
        if culprit.repro:
            culprit.repro = replace(culprit.repro, folder=str(folders[Path(culprit.repro.folder).name]))
    return returned.entry


def _hunt(plan: Plan, folder: Path, home: Path, flags: Mapping[str, Any]) -> _Returned:
    """On a node, in the shipped copy of `folder`. A file outside that must be where it is on the caller's machine."""
    from trt_minimize.hunt.hunter import Hunter

    moved: dict[str, str] = {}

    def on_node(spec: str) -> str:
        path = Path(os.path.normpath(home / spec))
        root = Path(os.path.normpath(home / folder))
        moved[here := str(Path.cwd() / path.relative_to(root) if path.is_relative_to(root) else path)] = spec
        return here

    with tempfile.TemporaryDirectory() as name, open_pool(flags["jobs"]) as pool:
        (out := Path(name, "out")).mkdir()
        local, pool.cap = plan.with_files(on_node), flags["max_memory"]
        outputs: dict[str, Any] = {
            "repro": plan.settings.repro and out,
            "save_fix": plan.settings.save_fix and out / "fixed.pt2",
        }
        moved |= {str(path): str(getattr(plan.settings, key)) for key, path in outputs.items() if path}
        log, cache = TrialLog(Path(name, "log")), NodeCache(flags["cache"] and home / flags["cache"])
        entry = replace(local, settings=replace(local.settings, **outputs)).run(Hunter(pool, log=log, cache=cache).hunt)

        def as_typed(text: str) -> str:
            for here in sorted(moved, key=len, reverse=True):
                text = text.replace(here, moved[here])
            return text

        files = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}
        return _Returned(_map_text(entry, as_typed), files, Path(name, "log").read_text(encoding="utf-8"))


def _map_text(value: T, change: Callable[[str], str]) -> T:
    mapped: Any = value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        mapped = replace(value, **{name: _map_text(each, change) for name, each in vars(value).items()})
    elif isinstance(value, dict):
        mapped = {_map_text(key, change): _map_text(each, change) for key, each in value.items()}
    elif isinstance(value, list):
        mapped = [_map_text(each, change) for each in value]
    elif isinstance(value, str):
        mapped = change(value)
    return mapped  # type: ignore[no-any-return]
