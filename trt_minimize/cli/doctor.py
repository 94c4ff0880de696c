"""`trt-minimize doctor`."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata

import click

from trt_minimize import __version__
from trt_minimize.config.flags import command
from trt_minimize.errors import Inconclusive
from trt_minimize.executor.pool import open_pool
from trt_minimize.report.wording import inert, printable
from trt_minimize.settings import Settings

_FRONT_ENDS = ("torch-tensorrt", "torch-tensorrt-rtx")
_SERIES = ("2.11", "2.12", "2.13", "2.14", "2.15")
_PACKAGES = ("torch", *_FRONT_ENDS, "tensorrt", "tensorrt-cu13", "tensorrt-rtx", "tensorrt-rtx-cu13")


@command()
@click.option("--backend", default=Settings.backend, metavar="NAME", help="The backend to try (default tensorrt).")
def doctor(backend: str) -> int:
    """Print versions and GPUs, and lower one trivial graph. Exits 0 if that works, and 3 if not."""
    with open_pool(1) as pool:  # in a worker, since a mismatched install may crash on import
        import torch

        from trt_minimize.frontend.device import choose_device
        from trt_minimize.judge.hooks import Hooks
        from trt_minimize.trial.smoke_build import SmokeBuild

        installed = {dist.name.replace("_", "-"): dist.version for dist in reversed(list(metadata.distributions()))}
        versions = {name: installed[name] for name in _PACKAGES if name in installed}
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        facts = {"trt-minimize": __version__, "python": platform.python_version(), **versions}
        facts["CUDA of torch"] = torch.version.cuda or "none: this is a CPU build"
        facts["GPUs"] = ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus) or "none"
        facts["nvFuser"] = next((f"{n} {v}" for n, v in installed.items() if n.startswith("nvfuser")), "not installed")
        settings = Settings(backend=backend)
        try:
            traits = SmokeBuild(replace(settings, device=str(choose_device(settings))), Hooks(), pool).traits.as_asked
            facts |= {key: str(value) for key, value in traits.environment.items()} | {"smoke build": "passed"}
        except Inconclusive as error:
            facts["smoke build"] = f"FAILED. {str(error).partition(chr(10))[0]}"
    for name, fact in facts.items():
        click.echo(inert(printable(f"{name + ':':20}{fact}")))
    for advice in mismatches(versions) if settings.compiler.library == "torch_tensorrt" else ():
        click.echo(f"Advice: {advice}")
    return 0 if facts["smoke build"] == "passed" else 3


def mismatches(
    versions: dict[str, str], python: tuple[int, ...] = sys.version_info[:2], machine: str = ""
) -> Iterator[str]:
    series = ".".join(versions.get("torch", "").split(".")[:2])
    present = [name for name in _FRONT_ENDS if name in versions]
    if len(present) > 1:
        yield "torch-tensorrt and torch-tensorrt-rtx overwrite each other. Uninstall both, then install one."
    machine = machine or platform.machine()
    if not present:
        yield f"Torch-TensorRT is not installed. {_install(_FRONT_ENDS[0], series, python, machine)}"
    for name in present:
        if not versions[name].startswith(f"{series}."):
            yield f"{name} {versions[name]} was not built for torch {series}. {_install(name, series, python, machine)}"


def _install(name: str, series: str, python: tuple[int, ...], machine: str) -> str:
    """A command for a wheel that exists. Each wheel pins one series of torch."""
    name = _FRONT_ENDS[0] if machine.lower() in ("aarch64", "arm64") else name  # there is no RTX build for those
    existing = [each for each in _SERIES if each != "2.15" or (name == _FRONT_ENDS[0] and python >= (3, 11))]
    if series in existing:
        return f'Run: pip install "{name}=={series}.*"'
    return (
        f'There is no {name} for torch {series} here. This also changes torch: pip install "{name}=={existing[-1]}.*"'
    )
