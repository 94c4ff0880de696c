"""`suite --ray`: each hunt as a Ray task. Ray schedules the tasks, retries them and ships the suite's folder.

Under `ray job submit --working-dir`, the job's folder is used as it is. A relative path in the user's code means what
it means in the caller's working folder. Reproducers, saved fixes and the lines of --log come back to the caller. If no
node has a hunt's resources, it waits for the cluster to grow for as long as its timeout, and is then broken.
"""

import dataclasses
import json
import logging
import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from trt_minimize.cli.session import Session
from trt_minimize.cli.shipping import shipped_copy
from trt_minimize.config.suite_file import SuiteHunt
from trt_minimize.errors import Inconclusive, InputError, Stopped, summarize
from trt_minimize.executor.memory import Memory
from trt_minimize.executor.pool import MAX_DEFAULT_JOBS, open_pool
from trt_minimize.report.files import PRIVATE, new_folder, private_folder
from trt_minimize.report.model import Repro
from trt_minimize.scratch import Scratch
from trt_minimize.store.cache import NodeCache
from trt_minimize.store.log import TrialLog
from trt_minimize.verdict.evidence import End, Evidence, Reason

_RETRIES = 3
_BUILT_IN = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}  # resources that Ray takes as options
_WAKE_SECONDS = 0.5
_GRACE_SECONDS = 10.0  # for a cancelled task to stop its workers and remove its files
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}  # see `shipped_copy`
_IMPATIENT = {"RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "5"}  # or a wrong address takes long


@contextmanager
def connected(address: str, folder: Path, hunts: Sequence[SuiteHunt]) -> Iterator[None]:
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
        with shipped_copy(folder, [file for hunt in hunts for file in hunt.files]) as copy:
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
    evidence: Evidence
    outputs: dict[str, bytes]  # the reproducers and the saved fix
    log: str


def gather_on_ray(
    session: Session, hunts: Sequence[SuiteHunt], folder: Path, flags: Mapping[str, Any]
) -> dict[str, Evidence]:
    """The evidence of each of the `hunts` by its name. Their paths start with `folder` as the user typed it."""
    import ray

    root = Path.cwd() if "working_dir" in _job_environment() else folder
    gathered: dict[str, Evidence] = {}
    running, started = {}, monotonic()
    for hunt in hunts:
        wanted = _resources(hunt, flags)
        own = {"max_memory": flags["max_memory"], "cache": flags["cache"], "memory": wanted.get("memory")}
        own["jobs"] = max(1, int(wanted["CPU"])) if flags["jobs"] is None else flags["jobs"]
        custom = {name: amount for name, amount in wanted.items() if name not in _BUILT_IN}
        options = {option: wanted.get(name) for name, option in _BUILT_IN.items()}
        task = ray.remote(_hunt).options(**options, resources=custom, max_retries=_RETRIES)
        running[task.remote(hunt, root, Path.cwd(), own)] = hunt, wanted
    try:
        with session.stoppable():
            while running:
                session.progress.step("hunting on Ray", len(gathered), len(hunts))
                for done in ray.wait(list(running), timeout=_WAKE_SECONDS)[0]:
                    hunt = running[done][0]
                    try:
                        gathered[hunt.name] = _received(ray.get(done), hunt, session)
                    except (ray.exceptions.RayError, OSError, InputError) as error:
                        cause = summarize(getattr(error, "cause", None) or error)
                        gathered[hunt.name] = _ended(hunt, Reason.UNKNOWN, f"The hunt was lost on Ray: {cause}")
                    del running[done]
                for reference, (hunt, wanted) in list(running.items()):  # a cluster may add the node that it lacks
                    has_waited = flags["ray"] == "local" or monotonic() - started > hunt.settings.timeout
                    if has_waited and not _nodes_with(wanted):
                        error_text = f"no node of the Ray cluster has {wanted}.\nSet `resources` in the suite."
                        gathered[hunt.name] = _ended(hunt, Reason.REFUSED, error_text)
                        ray.cancel(reference)
                        del running[reference]
    except Stopped as reason:
        for reference, (hunt, _) in running.items():
            ray.cancel(reference)
            gathered.setdefault(hunt.name, _ended(hunt, Reason.STOPPED, str(reason)))
        if running:
            for reference in ray.wait(list(running), num_returns=len(running), timeout=_GRACE_SECONDS)[1]:
                ray.cancel(reference, force=True)
    return gathered


def _resources(hunt: SuiteHunt, flags: Mapping[str, Any]) -> dict[str, float]:
    """A GPU where a hunt on this machine would take one, and a CPU for each worker."""
    device, may_grow = hunt.settings.device, flags["ray"] != "local"
    may_wait_for_gpu = may_grow and (device is not None or hunt.settings.compiler.needs_gpu)
    gpus = device != "cpu" and bool(_nodes_with({"GPU": 1}) or may_wait_for_gpu)
    wanted = {"GPU": int(gpus), **hunt.resources}
    shares = [node.get("CPU", 0) // max(1, node.get("GPU", 0) if gpus else 1) for node in _nodes_with(wanted)]
    cpus = min(max(shares, default=0), MAX_DEFAULT_JOBS if flags["jobs"] is None else flags["jobs"])
    return {"CPU": max(1, cpus), **wanted}


def _nodes_with(wanted: Mapping[str, float]) -> list[dict[str, float]]:
    import ray

    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [node for node in nodes if all(node.get(name, 0) >= amount for name, amount in wanted.items())]


def _ended(hunt: SuiteHunt, reason: Reason, message: str) -> Evidence:
    return replace(Evidence.of(hunt.model, hunt.settings), end=End(reason, message))


def _received(returned: _Returned, hunt: SuiteHunt, session: Session) -> Evidence:
    """Write the task's files where a local hunt would have."""
    session.log.write(returned.log)
    folders: dict[str, Path] = {}
    for name, data in returned.outputs.items():
        top, _, rest = name.partition("/")
        if rest and hunt.settings.repro:
            if (own := top.removesuffix(PRIVATE)) not in folders:
                folders[own] = new_folder(hunt.settings.repro, own)
            target = (folders[own] if own == top else private_folder(folders[own])) / rest
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(data)
        elif hunt.settings.save_fix:
            session.guard.write("save_fix", hunt.settings.save_fix.with_name(name), data)

    def moved(value: Any) -> Any:
        if not isinstance(value, Repro):
            return value
        folder = folders[Path(value.folder).name]
        return replace(value, folder=str(folder), private_folder=value.private_folder and str(private_folder(folder)))

    return _mapped(returned.evidence, moved)  # type: ignore[no-any-return]


def _hunt(hunt: SuiteHunt, folder: Path, home: Path, flags: Mapping[str, Any]) -> _Returned:
    """On a node, in the shipped copy of `folder`. A file outside that must be where it is on the caller's machine."""
    from trt_minimize.hunt.pipeline import gather
    from trt_minimize.target.resources import Resources

    moved, copy = dict[str, str](), Path.cwd()

    def on_node(spec: str) -> str:
        path = Path(os.path.normpath(home / spec))
        root = Path(os.path.normpath(home / folder))
        moved[here := str(copy / path.relative_to(root) if path.is_relative_to(root) else path)] = spec
        return here

    with ExitStack() as stack:
        name = stack.enter_context(Scratch())
        local, callers = hunt.with_files(on_node), Path(on_node("."))
        moved.pop(str(callers))
        stack.callback(os.chdir, copy)
        os.chdir(callers if callers.is_dir() else name)  # a relative path must find the caller's file, or none
        pool = stack.enter_context(open_pool(flags["jobs"]))
        pool.cap = flags["max_memory"].at_most(Memory(flags["memory"] or math.inf, math.inf))
        (out := Path(name, "out")).mkdir()
        Path(name, "log").touch()
        outputs: dict[str, Any] = {
            "repro": hunt.settings.repro and out,
            "save_fix": hunt.settings.save_fix and out / hunt.settings.save_fix.name,
        }
        moved |= {str(path): str(getattr(hunt.settings, key)) for key, path in outputs.items() if path}
        log, cache = TrialLog(Path(name, "log")), NodeCache(flags["cache"] and home / flags["cache"])
        local = replace(local, settings=replace(local.settings, **outputs))
        evidence = gather(
            *local.arguments, Evidence.of(local.model, local.settings), Resources(pool, log=log, cache=cache)
        )

        def as_typed(value: Any) -> Any:
            for here in sorted(moved, key=len, reverse=True) if isinstance(value, str) else ():
                value = value.replace(here, moved[here])
            return value

        files = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}
        return _Returned(_mapped(evidence, as_typed), files, Path(name, "log").read_text(encoding="utf-8"))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with `change` applied to everything in it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = replace(value, **{name: _mapped(each, change) for name, each in vars(value).items()})
    elif isinstance(value, dict):
        value = {_mapped(key, change): _mapped(each, change) for key, each in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)(_mapped(each, change) for each in value)
    return change(value)
