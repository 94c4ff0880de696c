"""`make upstream`: whether each supported Torch-TensorRT has every name, argument and default that we rely on.

It downloads the wheels and reads their source. It builds nothing, so it cannot show that any of them behaves.
"""

import ast
import re
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

ROOT, TOP = Path(__file__).parents[1], "torch_tensorrt"
VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15")
ALIASES = {"trt": TOP, "self._trt": TOP, TOP: TOP, "runtime": f"{TOP}.runtime", "state": f"{TOP}.runtime._cudagraphs"}
FILES = [*(ROOT / "trt_minimize/backends/tensorrt").glob("*.py"), ROOT / "trt_minimize/observe/tensorrt.py"]
OF_TENSORRT = ("engine_file.py", "messages.py")  # in these, `trt` is TensorRT itself
ANY = object()

# What the code reaches in ways that cannot be read off it.
NAMES = [
    *(f"runtime.{name}" for name in ("enable_pre_allocated_outputs", "enable_output_allocator", "weight_streaming")),
    "runtime.set_cudagraphs_mode",
    "runtime.optimization_profile",
    "dynamo.cross_compile_for_windows",
    "dynamo.conversion._TRTInterpreter.TRTInterpreter.run",
    "dynamo.partitioning._adjacency_partitioner.OpSupportTester.is_node_supported",
    "dynamo.partitioning._global_partitioner.TorchTensorRTOperatorSupport.is_node_supported",
    "dynamo.lowering.passes.pass_manager.DynamoPassManager.passes",
    "dynamo.conversion._ConverterRegistry.ConverterSupport.converter_implementation",
    "dynamo.runtime._MutableTorchTensorRTModule.MutableTorchTensorRTModule.original_model",
    "dynamo.runtime._CudaGraphsTorchTensorRTModule.CudaGraphsTorchTensorRTModule.compiled_module",
    "dynamo.CompilationSettings.pass_through_build_failures",
    "ts._compiler.compile",
    "ts._compiler.convert_method_to_trt_engine",
]
ARGUMENTS = {
    "dynamo.compile": {
        **dict.fromkeys(["exported_program", "arg_inputs", "kwarg_inputs", "device", "timing_cache_path"], ANY),
        **dict.fromkeys(["torch_executed_ops", "autocast_excluded_nodes", "autocast_calibration_dataloader"], ANY),
        **dict.fromkeys(["engine_cache_dir", "custom_engine_cache", "autocast_excluded_node_names"], ANY),
        **dict.fromkeys(["cache_built_engines", "reuse_cached_engines", "enable_autocast", "dryrun"], False),
        **dict.fromkeys(["disable_tf32", "use_fp32_acc", "truncate_double", "pass_through_build_failures"], False),
        **dict.fromkeys(["use_python_runtime", "decompose_attention"], False),
        "attn_bias_is_causal": True,
        "autocast_low_precision_type": None,
        "min_block_size": 5,
    },
    "dynamo.convert_exported_program_to_serialized_trt_engine": {"exported_program": ANY},
    "dynamo.refit_module_weights": {"compiled_module": ANY, "new_weight_module": ANY},
    "save": dict.fromkeys(["output_format", "retrace", "arg_inputs", "kwarg_inputs"], ANY),
    "dynamo.backend.backends._pretraced_backend": {"settings": ANY},
}
SINCE = {  # the code uses these only where they exist
    "filter_decomposition_table": "2.15",
    "autocast_excluded_node_names": "2.15",
    "optimization_profile": "2.14",
}


def used_names():
    """The dotted names under `torch_tensorrt` that the package imports, reads or patches."""
    for file in (file for file in FILES if file.name not in OF_TENSORRT):
        nodes, known = list(ast.walk(ast.parse(file.read_text()))), dict(ALIASES)
        for node in (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith(TOP)):
            known |= (imported := {each.name: f"{node.module}.{each.name}" for each in node.names})
            yield from imported.values()
        for node in nodes:
            text = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "patches.wrap":
                text = ".".join(map(ast.unparse, node.args[:2])).replace(".'", ".").rstrip("'")
                text = text if isinstance(node.args[1], ast.Constant) else ""
            for alias in (alias for alias in known if re.fullmatch(rf"{alias}(\.\w+)+", text) and ".__" not in text):
                yield known[alias] + text.removeprefix(alias)


class Source:
    def __init__(self, wheel):
        self._files = zipfile.ZipFile(wheel)
        self._module = cache(self._module)

    def _module(self, name):
        for path in {f"{name.replace('.', '/')}{end}" for end in (".py", "/__init__.py")} & set(self._files.namelist()):
            return ast.parse(self._files.read(path)), name if path.endswith("__init__.py") else name.rpartition(".")[0]
        return None

    def find(self, dotted, depth=0):
        """The definition that a name leads to and its module, or None."""
        parts = dotted.split(".")
        cut = next((at for at in range(len(parts), 0, -1) if self._module(".".join(parts[:at]))), 0)
        if not cut or depth > 8:
            return None
        (tree, package), rest = self._module(module := ".".join(parts[:cut])), parts[cut:]
        if not rest:
            return tree, module
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                for each in (each for each in node.names if (each.asname or each.name) in (rest[0], "*")):
                    path = [base, node.module, rest[0] if each.name == "*" else each.name, *rest[1:]]
                    if found := self.find(".".join(filter(None, path)), depth + 1):
                        return found
            elif rest[0] in _defined(node):
                inside = ast.walk(node if isinstance(node, ast.ClassDef) else tree)
                if len(rest) == 1 or any(rest[1] in _defined(each) or _says(each, rest[1]) for each in inside):
                    return node, module
        return None

    def defaults(self, function):
        """The default of each argument, where it is a literal or the name of one."""
        node, _ = self.find(function) or (None, None)
        given = node.args if node else ast.parse("def f(): ...").body[0].args
        padded = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
        pairs = zip(given.args + given.kwonlyargs, padded, strict=True)
        return {each.arg: self._literal(default) for each, default in pairs}

    def _literal(self, node):
        if isinstance(node, ast.Attribute) and (found := self.find(f"{TOP}.dynamo._defaults.{node.attr}")):
            node = getattr(found[0], "value", None)
        return node.value if isinstance(node, ast.Constant) else "not a literal"


def _defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [ast.unparse(each).removeprefix("self.") for each in targets]


def _says(node, name):
    """As the fields of a named tuple are given."""
    return isinstance(node, ast.Constant) and node.value == name


def missing(source, version):
    def applies(name):
        return SINCE.get(name.rpartition(".")[2], version) <= version

    names = sorted({*used_names(), *(f"{TOP}.{name}" for name in NAMES)})
    owners = {name: name.removesuffix(".passes").removesuffix(".items") for name in filter(applies, names)}
    yield from (f"has no {name}" for name, owner in owners.items() if not (source.find(name) or source.find(owner)))
    for function, wanted in ARGUMENTS.items():
        found = source.defaults(f"{TOP}.{function}")
        for name in filter(applies, wanted):
            if name not in found:
                yield f"has no argument {name} in {function}"
            elif wanted[name] not in (ANY, found[name]):
                yield f"has {name}={found[name]!r} in {function}, and we count on {wanted[name]!r}"


def download(version, folder):
    target = ["--only-binary=:all:", "--python-version=3.12", "--platform=manylinux_2_28_x86_64"]
    command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", *target, "-d", folder]
    subprocess.run([*command, f"torch-tensorrt=={version}.*"], check=True)
    return max(folder.glob(f"{TOP}-{version}.*.whl"))


if __name__ == "__main__":
    faults = []
    for version in VERSIONS:
        found = list(missing(Source(download(version, ROOT / "build/upstream")), version))
        print(*(f"Torch-TensorRT {version} {each}." for each in found or ["has all that we use"]), sep="\n")
        faults += found
    print("Only the source was read. Nothing was built or run.")
    sys.exit(bool(faults))
