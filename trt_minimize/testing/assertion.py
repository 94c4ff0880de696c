"""`assert_matches`: the command on a model in memory, with an exception in place of the exit code."""

import warnings
from dataclasses import fields, replace
from typing import Any

from trt_minimize.api.minimizer import TensorRTMinimizerSetting, as_settings
from trt_minimize.cli.outputs import Outputs
from trt_minimize.cli.session import open_session
from trt_minimize.config.flags import settings_from
from trt_minimize.config.keys import as_flags
from trt_minimize.observe.patching import paused
from trt_minimize.quiet import hushed
from trt_minimize.report import table
from trt_minimize.settings import Settings


def assert_matches(module: Any, inputs: Any = None, **settings: Any) -> None:
    """Fail with the report unless the command would exit 0 for this model.

    `settings` are fields of `TensorRTMinimizerSetting`, or flags of the command with `_` in place of `-`.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    own = {each.name: settings.pop(each.name) for each in fields(TensorRTMinimizerSetting) if each.name in settings}
    jobs = settings.pop("jobs", 0)
    flags = as_flags(settings) | {"jobs": jobs}
    chosen = _joined(as_settings(TensorRTMinimizerSetting(**own)), settings_from(flags, module))
    outputs = Outputs(flags | {"save_fix": chosen.save_fix}, ())
    with hushed(), paused(), open_session(flags, outputs.guard) as session:
        report = outputs.compared(session.hunt(module, inputs, chosen))
    if kept := outputs.write(report):
        warnings.warn(kept, stacklevel=2)
    if session.exit_code(0):
        raise KeyboardInterrupt
    if report.exit_code:
        raise AssertionError(table.as_text(report))


def _joined(first: Settings, second: Settings) -> Settings:
    """With whatever either of them has changed from the default."""
    default = vars(Settings())
    return replace(first, **{name: value for name, value in vars(second).items() if value != default[name]})
