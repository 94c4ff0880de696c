"""`suite --ray`: each hunt as a Ray task. Ray schedules the tasks, retries them and ships the suite's folder."""

import dataclasses
import json
import logging
import math
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from trt_minimize.cli.session import Session
from trt_minimize.cli.shipping import shipped_copy
from trt_minimize.config.suite_file import Plan
from trt_minimize.errors import Inconclusive, InputError, Stopped, summarize
from trt_minimize.executor.memory import Memory
from trt_minimize.executor.pool import MAX_DEFAULT_JOBS, open_pool
from trt_minimize.report.files import PRIVATE, new_folder, private_folder
from trt_minimize.report.merge import NO_VERDICT
from trt_minimize.report.model import Entry, Report
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog

_RETRIES = 3
_BUILT_IN = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}  # resources that Ray takes as options
_WAKE_SECONDS = 0.5
_GRACE_SECONDS = 10.0  # for a cancelled task to stop its workers and remove its files
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}  # see `shipped_copy`
_IMPATIENT = {"RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "5"}  # or a wrong address takes long


@contextmanager
def connected(address: str, folder: Path, plans: Sequence[Plan]) -> Iterator[None]:
    """Every task gets a copy of `folder`, unless this runs in a Ray job that has a working folder of its own."""
    for name, value in (_ENVIRONMENT | ({} if address == "local" else _IMPATIENT)).items():
        os.environ.setdefault(name, value)
    try:
        import pathspec  # noqa: F401
        import ray
    except ImportError as error:
        raise InputError(
            f"--ray needs {error.name}, which is not installed.\nInstall it: pip install 'trt-minimize[ray]'"
        ) from error
    ours = signal.getsignal(signal.SIGTERM)
    try:
        with shipped_copy(folder, [file for plan in plans for file in plan.files]) as copy:
            ours_too = {"working_dir": str(copy), "py_modules": [str(Path(__file__).parents[1])]}
            shipped = {key: value for key, value in ours_too.items() if key not in _job_environment()}
            own: Any = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, runtime_env=shipped, logging_level=logging.ERROR, log_to_driver=False, **own)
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


def _job_environment() -> dict[str, Any]:
    """What `ray job submit` has set. Ray refuses a second value for any of it."""
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}


@dataclass(frozen=True)
class _Returned:
    entry: Entry
    outputs: dict[str, bytes]  # the reproducers and the saved fix
    log: str


def hunt_on_ray(session: Session, plans: Sequence[Plan], folder: Path, flags: Mapping[str, Any]) -> list[Entry]:
    """The entries in the order of `plans`, whose paths start with `folder` as the user typed it."""
    import ray

    root = Path.cwd() if "working_dir" in _job_environment() else folder
    entries = {plan.name: Entry(plan.name, error=plan.error) for plan in plans if plan.error}
    running, started = {}, monotonic()
    for plan in (plan for plan in plans if not plan.error):
        wanted = _resources(plan, flags)
        own = {"max_memory": flags["max_memory"], "cache": flags["cache"], "memory": wanted.get("memory")}
        own["jobs"] = max(1, int(wanted["CPU"])) if flags["jobs"] is None else flags["jobs"]
        custom = {name: amount for name, amount in wanted.items() if name not in _BUILT_IN}
        options = {option: wanted.get(name) for name, option in _BUILT_IN.items()}
        task = ray.remote(_hunt).options(**options, resources=custom, max_retries=_RETRIES)
        running[task.remote(plan, root, Path.cwd(), own)] = plan, wanted
    try:
        with session.stoppable():
            while running:
                session.progress.step("hunting on Ray", len(entries), len(plans))
                for done in ray.wait(list(running), timeout=_WAKE_SECONDS)[0]:
                    plan = running[done][0]
                    try:
                        entries[plan.name] = _received(ray.get(done), plan, session)
                    except (ray.exceptions.RayError, OSError, InputError) as error:
                        cause = summarize(getattr(error, "cause", None) or error)
                        entries[plan.name] = _unfinished(plan, f"The hunt was lost on Ray: {cause}")
                    del running[done]
                for reference, (plan, wanted) in list(running.items()):  # a cluster may add the node that it lacks
                    has_waited = flags["ray"] == "local" or monotonic() - started > plan.settings.timeout
                    if has_waited and not _nodes_with(wanted):
                        error_text = f"no node of the Ray cluster has {wanted}.\nSet `resources` in the suite."
                        entries[plan.name] = Entry(plan.name, error=error_text)
                        ray.cancel(reference)
                        del running[reference]
    except Stopped as reason:
        for reference, (plan, _) in running.items():
            ray.cancel(reference)
            entries.setdefault(plan.name, _unfinished(plan, f"{reason} {NO_VERDICT}"))
        if running:
            for reference in ray.wait(list(running), num_returns=len(running), timeout=_GRACE_SECONDS)[1]:
                ray.cancel(reference, force=True)
    return [entries[plan.name] for plan in plans]


def _resources(plan: Plan, flags: Mapping[str, Any]) -> dict[str, float]:
    """A GPU where a hunt on this machine would take one, and a CPU for each worker."""
    device, may_grow = plan.settings.device, flags["ray"] != "local"
    may_wait_for_gpu = may_grow and (device is not None or plan.settings.compiler.needs_gpu)
    gpus = device != "cpu" and bool(_nodes_with({"GPU": 1}) or may_wait_for_gpu)
    wanted = {"GPU": int(gpus), **plan.resources}
    shares = [node.get("CPU", 0) // max(1, node.get("GPU", 0) if gpus else 1) for node in _nodes_with(wanted)]
    cpus = min(max(shares, default=0), MAX_DEFAULT_JOBS if flags["jobs"] is None else flags["jobs"])
    return {"CPU": max(1, cpus), **wanted}


def _nodes_with(wanted: Mapping[str, float]) -> list[dict[str, float]]:
    import ray

    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [node for node in nodes if all(node.get(name, 0) >= amount for name, amount in wanted.items())]


def _unfinished(plan: Plan, message: str) -> Entry:
    return Entry(plan.name, Report(model=plan.model, message=message, finished=False))


def _received(returned: _Returned, plan: Plan, session: Session) -> Entry:
    """Write the task's files where a local hunt would have."""
    session.log.write(returned.log)
    folders: dict[str, Path] = {}
    for name, data in returned.outputs.items():
        top, _, rest = name.partition("/")
        if rest and plan.settings.repro:
            if (own := top.removesuffix(PRIVATE)) not in folders:
                folders[own] = new_folder(plan.settings.repro, own)
            target = (folders[own] if own == top else private_folder(folders[own])) / rest
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
        elif plan.settings.save_fix:
            session.guard.write("save_fix", plan.settings.save_fix.with_name(name), data)
    for culprit in returned.entry.report.culprits if returned.entry.report else ():
        if culprit.repro:
            folder = folders[Path(culprit.repro.folder).name]
            private = str(private_folder(folder)) if culprit.repro.private_folder else None
            culprit.repro = replace(culprit.repro, folder=str(folder), private_folder=private)
    return returned.entry


def _hunt(plan: Plan, folder: Path, home: Path, flags: Mapping[str, Any]) -> _Returned:
    """On a node, in the shipped copy of `folder`. A file outside that must be where it is on the caller's machine."""
    from trt_minimize.hunt.hunter import Hunter

    moved, copy = dict[str, str](), Path.cwd()

    def on_node(spec: str) -> str:
        path = Path(os.path.normpath(home / spec))
        root = Path(os.path.normpath(home / folder))
        moved[here := str(copy / path.relative_to(root) if path.is_relative_to(root) else path)] = spec
        return here

    with ExitStack() as stack:
        name = stack.enter_context(tempfile.TemporaryDirectory())
        local, callers = plan.with_files(on_node), Path(on_node("."))
        moved.pop(str(callers))
        stack.callback(os.chdir, copy)
        os.chdir(callers if callers.is_dir() else name)  # a relative path must find the caller's file, or none
        pool = stack.enter_context(open_pool(flags["jobs"]))
        pool.cap = flags["max_memory"].at_most(Memory(flags["memory"] or math.inf, math.inf))
        (out := Path(name, "out")).mkdir()
        Path(name, "log").touch()
        outputs: dict[str, Any] = {
            "repro": plan.settings.repro and out,
            "save_fix": plan.settings.save_fix and out / plan.settings.save_fix.name,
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


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _map_text(each, change) for name, each in vars(value).items()})
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
