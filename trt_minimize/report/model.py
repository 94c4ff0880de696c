"""The report. Its fields are the JSON format, which docs/report.md describes: add to them, and never take away."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from trt_minimize.outcome import Basis, Gap, Outcome

SCHEMA_VERSION = 1

Kind = Literal["wrong_value", "build_error", "crash", "timeout", "drift", "quantization"]
Quantization = Literal["engine", "loss"]  # the build against the quantized model, or against the model in float
OnnxReference = Literal["onnxruntime", "stored_outputs"]
Stage = Literal[
    "precision",
    "decomposition",
    "lowering_pass",
    "engine",
    "runtime",
    "cuda_graph",
    "state",
    "input",
    "refit",
    "engine_cache",
    "save_load",
    "copy",
    "weights",
    "guard",
    "overwritten_output",
    "exporter",
    "optimizer",
    "parser",
    "built_file",
    "output_order",
    "conversion",
    "tracing",
    "export",
    "option",
    "integer",
    "device",
    "functionalization",
]


@dataclass
class Node:
    name: str  # in the user's graph
    op: str
    module: str = ""
    source: str | None = None
    aten_name: str = ""
    occurrence: int = 0  # how many earlier nodes of `module` have the same op
    shape: list[int] | None = None
    dtype: str | None = None
    code: str = ""  # the line at `source`
    caller: str | None = None  # the place in `forward` that led to `source`, if that is in a helper
    caller_code: str = ""


@dataclass
class OnnxNode:
    op_type: str
    name: str = ""  # in the file that the model is exported to, where that is known
    module: str = ""


@dataclass
class Error:
    metric: str
    value: float | None = None
    allowed: float | None = None
    relative_l2: float | None = None
    max_abs: float | None = None
    detail: str = ""


@dataclass
class Top1:
    agreeing: int
    rows: int


@dataclass
class Descent:
    """What a hunt inside the culprit found."""

    level: Literal["aten", "core", "prims"]
    result: Literal["primitive", "decomposed_form_is_right", "indivisible", "unknown"]
    primitives: list[str] = field(default_factory=list)
    detail: str = ""


@dataclass
class Departure:
    """The node that first has another dtype or shape than in PyTorch, and the one that then fails."""

    node: str
    of: Literal["dtype", "shape"]
    got: str
    expected: str
    rejected_by: str = ""


@dataclass
class Repro:
    folder: str
    verified: bool  # it was run in a new process, and exited 1
    real_data: list[str] = field(default_factory=list)  # the tensors that random values could not replace
    size_bytes: int = 0
    copied: list[str] = field(default_factory=list)  # the user's modules that lie beside the script
    needs: list[str] = field(default_factory=list)  # the data files that those modules read, which were not copied
    private_folder: str | None = None  # beside `folder`; it holds whatever contains the real data


@dataclass
class Culprit:
    kind: Kind
    nodes: list[Node]
    error: Error | None = None
    message: str = ""
    samples: list[str] = field(default_factory=list)
    graph: str = ""  # which of the model's graphs holds it, where torch.compile made several
    first_call: int | None = None  # the first of the report's `calls` that shows it, counted from 1
    flaky: bool = False
    failure_rate: float | None = None
    static_cut: bool = False
    needs_dynamic: bool | None = None
    needs_options: list[str] = field(default_factory=list)  # it is right with the defaults in place of the user's
    departure: Departure | None = None
    stage: Stage | None = None
    lowering_pass: str | None = None
    explanation: str = ""
    source: str | None = None  # with no nodes: the script's line at which the step of `stage` was taken
    code: str = ""
    value_range: list[float] | None = None  # the least and greatest size of the values that the precision cannot hold
    descent: Descent | None = None
    onnx_nodes: list[OnnxNode] = field(default_factory=list)
    fused_layers: list[str] = field(default_factory=list)  # of the engine, which hold its nodes
    repro: Repro | None = None
    status: Literal["new", "known", "fixed"] | None = None
    worse: bool = False  # known, but its error grew, or it fails with another message
    added_copy: bool = False  # known, as one more copy of a faulty layer that the baseline has

    @property
    def is_of_modules(self) -> bool:
        """Its nodes are whole modules, which a hunt on a task has found."""
        return bool(self.nodes) and all(node.aten_name == node.module and "." not in node.op for node in self.nodes)

    @property
    def fault(self) -> tuple[object, ...]:
        """Equal for repeats of one fault, such as the same op in every layer."""
        return *self.fault_in_any_graph, self.needs_dynamic if self.kind != "quantization" else None

    @property
    def fault_in_any_graph(self) -> tuple[object, ...]:
        """A graph with fixed shapes cannot tell whether a fault needs dynamic ones."""
        if self.kind == "quantization":
            return (self.kind,)
        ops = () if self.is_of_modules else tuple(node.op for node in self.nodes)
        step = self.source if self.stage == "conversion" else None  # each step of a script has a cause of its own
        return self.kind, ops, self.error and self.error.metric, self.stage, step


@dataclass
class Unscanned:
    nodes: list[Node]
    reason: str


@dataclass
class Changes:
    """What `apply_fix` does."""

    options: dict[str, Any] = field(default_factory=dict)
    decompose: list[str] = field(default_factory=list)  # ops
    fp32_nodes: list[str] = field(default_factory=list)  # by `aten_name`
    pytorch_nodes: list[str] = field(default_factory=list)
    unquantized_nodes: list[str] = field(default_factory=list)  # quantizers to leave out
    functional: bool = False  # the fix is the functional form itself: writes are made outside, inputs made contiguous
    original_nodes: list[str] = field(default_factory=list)  # to keep in PyTorch, in the graph as the user has it
    original: bool = False  # that graph is built, even if none of its nodes is kept in PyTorch
    following_casts: list[str] = field(default_factory=list)  # nodes whose dtype is the model's, whatever that is
    # For a model that is lowered as it is called:
    parts: list[str] = field(default_factory=list)  # the modules and methods that a task calls
    fp32_modules: list[str] = field(default_factory=list)
    fp32_outputs: list[str] = field(default_factory=list)  # those of them whose results are not cast back
    multiplying: list[str] = field(default_factory=list)  # classes of modules that cannot take such a result as it is
    unquantized_modules: list[str] = field(default_factory=list)
    pytorch_sites: list[list[str]] = field(default_factory=list)  # nodes of any graph, by module, op and source line
    casts_graphs: bool = False  # each graph is cast node by node, so that those sites compute in fp32
    low_precision_results: bool = False  # the task computes with the weights, so the parts' results are not cast back
    # What --precision auto has chosen:
    precision: str | None = None  # None for fp32
    unquantized: bool = False
    # For an ONNX file:
    onnx_restored: list[str] = field(default_factory=list)  # nodes that are written as its reference has them
    onnx_rewritten: list[str] = field(default_factory=list)  # nodes that are written with other ops
    onnx_barriers: list[str] = field(default_factory=list)  # tensors after which a node is put that breaks a fusion
    onnx_outputs: list[str] = field(default_factory=list)  # tensors that become outputs too

    @property
    def edits_onnx(self) -> bool:
        return bool(self.onnx_restored or self.onnx_rewritten or self.onnx_barriers or self.onnx_outputs)


@dataclass
class Fix:
    verified: bool
    description: str
    changes: Changes
    code: str = ""
    error_before: Error | None = None
    error_after: Error | None = None
    lowered_share: float | None = None
    latency_ms: float | None = None
    unfixed_latency_ms: float | None = None
    latency_spread_ms: float | None = None  # among the rounds in which each was timed
    unfixed_latency_spread_ms: float | None = None
    latency_is_steady: bool = False  # both were timed in the same rounds, so they can be compared
    graph: str = ""  # a digest of the graph in which the nodes of `changes` have their names
    fp32_share: float = 0.0
    tried_in_fp32: list[list[float]] = field(default_factory=list)  # a share of the nodes, and the model's error then
    recipe: str = ""  # code that does the same without trt-minimize, and that matched in the user's own build
    saved: str | None = None  # the file that --save-fix wrote, and that matched in a new process
    saved_parts: dict[str, str] = field(default_factory=dict)  # or the file of each module that a task calls
    precise_share: float | None = None  # of the weights, those in the modules that stay in fp32 or unquantized
    samples_searched: int = 0
    samples_held_out: int = 0
    error_held_out: Error | None = None
    held_out_tries: int = 0  # the fixes that were tested on those samples, this one included
    nodes_to_exclude: list[str] = field(default_factory=list)  # the plan for ModelOpt's AutoCast, as patterns


@dataclass
class PrecisionCandidate:
    """One precision, with the smallest plan that meets the metric."""

    precisions: list[str]  # that it computes in, the lowest first
    plan: str = ""  # what it keeps in a higher one
    holds: bool = False  # on the samples of the search, and on those held out
    chosen: bool = False  # it is the fastest that holds or, in a tie, the simplest
    reason: str = ""  # why it does not hold
    error_searched: Error | None = None
    error_held_out: Error | None = None
    latency_ms: float | None = None
    latency_spread_ms: float | None = None
    size_bytes: int | None = None  # of the weights, each in the precision that the plan gives it


@dataclass
class Coverage:
    nodes: int = 0
    lowered: int = 0
    in_pytorch: list[str] = field(default_factory=list)


@dataclass
class Sizes:
    """One size of the inputs that may vary, under the first dimension that has it."""

    input: str
    dim: int
    low: int
    high: int | None  # None if it has no declared bound
    tried: list[int] = field(default_factory=list)


@dataclass
class GraphNode:
    """One node of the whole graph, with its error when it was lowered alone."""

    aten_name: str
    name: str
    op: str
    inputs: list[str] = field(default_factory=list)
    error: float | None = None
    allowed: float | None = None
    module: str = ""


@dataclass
class Stats:
    builds: int = 0
    seconds: float = 0.0
    jobs: int = 0
    first_suspect_seconds: float | None = None
    cached: int = 0  # nodes that were not tried, since they were right in an earlier hunt


@dataclass
class Report:
    schema_version: int = SCHEMA_VERSION
    verdict: Literal["pass", "fail", "inconclusive"] = "inconclusive"
    complete: bool = False
    verified_by: Basis | None = None  # what showed that it is complete
    finished: bool = True  # False if a signal, the time limit or the machine ended the hunt
    culprits: list[Culprit] = field(default_factory=list)
    latent: list[Culprit] = field(default_factory=list)
    unscanned: list[Unscanned] = field(default_factory=list)
    suspects: list[Culprit] = field(default_factory=list)  # they fail alone, and nothing more is known
    region: list[Node] = field(default_factory=list)  # what a search that was stopped had narrowed a fault to
    ranking: list[str] = field(default_factory=list)  # for drift: the nodes whose rounding matters most, in order
    fixed: list[Culprit] | None = None  # a list when the report was compared with a baseline
    changed: list[str] = field(default_factory=list)  # the versions and settings that differ from the baseline's
    regression: str = ""  # how the whole model fails worse than the baseline's did, or in another way
    reference: str | None = None  # the dtype of the weights with which PyTorch ran the model
    onnx_reference: OnnxReference | None = None  # what stands for PyTorch, if the model is an ONNX file
    onnx_file: str | None = None  # the file whose own nodes the culprits are
    quantization: Quantization | None = None  # for a quantized model, which question the hunt answers
    cosine: float | None = None  # the least cosine similarity of any output
    top1: Top1 | None = None  # of the outputs that look like scores
    failure: Kind | None = None  # how the whole model fails
    error: Error | None = None  # of the whole model
    metrics: list[Error] = field(default_factory=list)  # each of the user's, over all the samples
    message: str = ""  # why the hunt is inconclusive, or how the whole model broke
    first_call: int | None = None  # the first of `calls` that goes wrong, counted from 1
    calls_compared: int | None = None  # these three are for a script's own build
    compared_with: Literal["function", "graph", "program"] | None = None
    fresh_build: Literal["right", "same", "different"] | None = None  # whether it fails as the script's did
    parts: list[str] = field(default_factory=list)  # the modules that a task calls, and that were lowered
    notes: list[str] = field(default_factory=list)
    notes_on_graphs: list[str] = field(default_factory=list)  # those of `notes` that hold for only some graphs
    fix: Fix | None = None
    candidates: list[PrecisionCandidate] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    model: str = ""
    samples: list[str] = field(default_factory=list)
    calls: list[str] = field(default_factory=list)  # the sample of each
    sizes: list[Sizes] = field(default_factory=list)
    smallest_failing_shape: str | None = None  # of those that --sweep tried
    tolerance_rules: list[str] = field(default_factory=list)  # those that changed some result
    settings: dict[str, Any] = field(default_factory=dict)
    stats: Stats = field(default_factory=Stats)
    environment: dict[str, Any] = field(default_factory=dict)
    graph: list[GraphNode] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The report as the JSON file has it."""
        return asdict(self)

    @property
    def exit_code(self) -> int:
        if self.verdict == "inconclusive":
            return 3
        if self.verdict == "pass":  # saving is the last step, so an older file may still be in its place
            return 3 if self.settings.get("save_fix") and not self.finished else 0
        has_news = any(culprit.status == "new" or culprit.worse for culprit in self.culprits)
        is_unsaved = self.settings.get("save_fix") and not (self.fix and self.fix.saved)
        if self.fixed is None or self.regression or has_news or is_unsaved:
            return 1
        return 0 if self.complete else 3  # known faults may be hiding a new one


@dataclass
class Entry:
    """One hunt of a suite. It has a report, or an error if its files or settings are wrong."""

    name: str
    report: Report | None = None
    error: str | None = None

    @property
    def exit_code(self) -> int:
        return self.report.exit_code if self.report else 2


@dataclass
class Suite:
    schema_version: int = SCHEMA_VERSION
    hunts: list[Entry] = field(default_factory=list)
    script: str | None = None  # the command whose graphs these are
    notes: list[str] = field(default_factory=list)
    partial: bool = False  # the script failed, or compiled something that could not be hunted

    def to_dict(self) -> dict[str, Any]:
        """The report as the JSON file has it."""
        return asdict(self)

    @property
    def exit_code(self) -> int:
        """A failure outranks a broken entry, which outranks an inconclusive one."""
        return min((entry.exit_code for entry in self.hunts if entry.exit_code), default=3 if self.partial else 0)


def is_finished(result: Report | Suite) -> bool:
    """Whether every hunt ran to its end and gave a verdict."""
    if isinstance(result, Suite) and result.partial:
        return False
    return all(
        each.report and each.report.finished and each.report.verdict != "inconclusive" for each in entries(result)
    )


def entries(result: Report | Suite) -> list[Entry]:
    return result.hunts if isinstance(result, Suite) else [Entry(result.model or "model", result)]


def faults(culprits: list[Culprit]) -> list[list[Culprit]]:
    """The culprits, with repeats of one fault together. Those that a baseline excuses come last."""
    groups: dict[tuple[object, ...], list[Culprit]] = {}
    for culprit in culprits:
        groups.setdefault((culprit.fault, culprit.status, culprit.worse, culprit.added_copy), []).append(culprit)
    return sorted(groups.values(), key=lambda group: group[0].status == "known" and not group[0].worse)


def count_of(culprits: list[Culprit]) -> int:
    """Nodes that several graphs of a model share count once."""
    in_any_graph = {(each.stage, *((node.name, node.source) for node in each.nodes)) for each in culprits}
    return len(in_any_graph if any(each.graph for each in culprits) else culprits)


def worst_of(repeats: list[Culprit]) -> Culprit:
    """The one whose error stands for the fault."""
    return max(repeats, key=lambda culprit: (culprit.error and culprit.error.value) or 0)


def culprit_at(stage: Stage, explanation: str, failure: Outcome) -> Culprit:
    """One that has no nodes."""
    kind: Any = failure.status.value
    return Culprit(kind, [], error_of(failure.gap), failure.message, stage=stage, explanation=explanation)


def error_of(gap: Gap | None) -> Error | None:
    return Error(gap.metric, gap.value, gap.allowed, gap.relative_l2, gap.max_abs, gap.detail) if gap else None
