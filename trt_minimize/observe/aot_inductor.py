"""Observing AOTInductor: the package that the script builds, and each model that it loads from that file."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trt_minimize import torch_private
from trt_minimize.frontend.moving import homes
from trt_minimize.observe import ahead
from trt_minimize.observe.files import SavedFiles
from trt_minimize.observe.frames import step_here
from trt_minimize.observe.lives import Lives
from trt_minimize.observe.patching import Patches


def patch(patches: Patches, inductor: ModuleType) -> None:
    lives, files = patches.shared(Lives), patches.shared(SavedFiles)
    patched: set[type] = set()

    def packaging(package: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(package).bind(*args, **kwargs).arguments
        program, path = given["exported_program"], given.get("package_path") or "model.pt2"
        options = torch_private.inductor_settings() | (given.get("inductor_configs") or {})
        options = {name: value for name, value in options.items() if not name.startswith("aot_inductor")}
        watch = ahead.start(patches, program, "inductor", options, next((x.type for x in homes(program)), "cpu"))
        if patches.journal.overrides:
            files.skip(ahead.module_for(patches, watch, None), path)
        elif (built := ahead.build(patches, watch, lambda: package(*args, **kwargs))) is None:
            files.skip(watch.new_module(), path)
        else:
            watch.record.step = step_here("save_load", "The package is wrong, and torch.compile builds it rightly.")
            lives.packaged(path := built, watch)
            lives.expect_call(watch, lambda *args, **kwargs: inductor.aoti_load_package(path)(*args, **kwargs))
        return path

    def loading(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        model = files.loading(load, *args, **kwargs)
        if lives.watch_of(model) and hasattr(kind := type(model), "load_constants") and kind not in patched:
            patched.add(kind)
            patches.replace(kind, "__call__", lives.judging(kind.__call__))
            patches.wrap(kind, "load_constants", refitting)
            patches.wrap(kind, "__deepcopy__", files.converting)
        return model

    def refitting(load_constants: Callable[..., Any], model: Any, constants_map: Any, **kwargs: Any) -> None:
        if watch := lives.watch_of(model):
            lives.settle(watch)
        load_constants(model, constants_map, **kwargs)
        with patches.journal.guarding("AOTInductor"):
            if watch:
                lives.follow(model, watch.followed(step_here("refit"), watch.with_weights(constants_map)))

    patches.wrap(inductor, "aoti_compile_and_package", packaging)
    patches.wrap(inductor, "aoti_load_package", loading)
    for name in ("aot_compile", "compile", "standalone_compile"):
        patches.cannot_judge(inductor, name, f"a graph with Inductor's {name}")
