"""What pytest loads in every run. Unless it is asked for, it does nothing and imports nothing more."""

import shlex

import pytest

MARKER = "no_trt_minimize"
_FILES = {
    "baseline": "An earlier --trt-minimize-json: fail only for what is new or worse.",
    "json": "Write one report of all the tests.",
    "html": "Write it as one self-contained page.",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("trt-minimize", "trt-minimize (each of these options turns it on)")
    group.addoption(
        "--trt-minimize",
        action="store_true",
        help="Compare each call of what the tests compile with PyTorch, and fail the test that made a wrong one.",
    )
    for name, text in _FILES.items():
        group.addoption(f"--trt-minimize-{name}", metavar="PATH", help=text)
    group.addoption(
        "--trt-minimize-flags", metavar="FLAGS", help="More flags of `trt-minimize run`, as in ='--explain --jobs 2'."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, since a conftest may compile something as it is imported."""
    given = vars(early_config.known_args_namespace)
    words = [f"--{name}={given[f'trt_minimize_{name}']}" for name in _FILES if given[f"trt_minimize_{name}"]]
    if words or given["trt_minimize"] or given["trt_minimize_flags"]:
        from trt_minimize.testing.hooks import PytestHooks

        try:
            hooks = PytestHooks([*words, *shlex.split(given["trt_minimize_flags"] or "")])
        except ValueError as error:
            raise pytest.UsageError(f"--trt-minimize: {error}") from None
        early_config.add_cleanup(hooks.close)
        early_config.pluginmanager.register(hooks)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: --trt-minimize does not judge what this test compiles")
