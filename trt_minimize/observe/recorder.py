"""The folder of cases, and the suite file that lists them. Both are kept current, so a crash loses nothing.

Imports no torch.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_minimize.errors import summarize
from trt_minimize.settings import MAX_CALLS, MAX_MIB, SUITE_VERSION


@dataclass
class Graph:
    """One lowering. Calls that need other weights or other Python values make a case of their own."""

    name: str
    table: dict[str, Any]  # what its cases' entries in the suite share
    calls: int = 0
    kept: int = 0
    cases: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Recorder:
    folder: Path
    overrides: Mapping[str, Any] = field(default_factory=dict)  # keys of the suite that replace the script's own
    max_calls: int = MAX_CALLS  # of each graph
    max_bytes: int = MAX_MIB * 2**20  # of all the calls' inputs
    graphs: list[Graph] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lost: bool = False  # some graph could not be captured at all
    _bytes: int = 0
    _files: int = 0
    _labels: Counter[str] = field(default_factory=Counter)

    def add_graph(self, label: str, route: str, backend: str, options: Mapping[str, Any], device: str) -> Graph:
        """Graphs are numbered under their label, so that a name stays the same from run to run."""
        chosen = self.overrides.get("backend", backend)
        options = {**(options if chosen == backend else {}), **self.overrides.get("options", {})}
        table = {"route": route, **({"device": device} if device == "cpu" and chosen != "tensorrt" else {})}
        self._labels[label] += 1
        name = f"{label} graph {self._labels[label]}"
        self.graphs.append(Graph(name, {**table, **self.overrides, "backend": chosen, "options": options}))
        return self.graphs[-1]

    def add_case(self, graph: Graph, model: str, **keys: Any) -> dict[str, Any]:
        name = graph.name + (f", case {len(graph.cases) + 1}" if graph.cases else "")
        imports = [*graph.table.get("import", ()), *keys.pop("imports", ())]
        graph.cases.append({"name": name, "model": model, "inputs": [], **graph.table, **keys, "import": imports})
        self.write()
        return graph.cases[-1]

    def admits(self, graph: Graph, size: Callable[[], int]) -> bool:
        """Count a call, and say whether to keep it. State carries over, so none is kept after one that was not."""
        graph.calls += 1
        if graph.kept + 1 < graph.calls or graph.kept >= self.max_calls:
            return False
        if (total := self._bytes + size()) > self.max_bytes:
            return False
        graph.kept, self._bytes = graph.kept + 1, total
        return True

    def add_call(self, case: dict[str, Any], number: int, save: Callable[[Path], None]) -> None:
        """`number` says which call of the compiled function this is part of."""
        (folder := self.folder / Path(case["model"]).stem).mkdir(exist_ok=True)
        earlier = len(list(folder.glob(f"call-{number}.*")))
        save(path := folder / f"call-{number}{f'.{earlier + 1}' if earlier else ''}.pt")
        case["inputs"].append(f"{folder.name}/{path.name}")
        self.write()

    def new_file(self, kind: str, suffix: str) -> Path:
        self._files += 1
        return self.folder / f"{kind}-{self._files}{suffix}"

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    @contextmanager
    def guarding(self, graph: Graph) -> Iterator[None]:
        """What cannot be captured must not stop the script."""
        try:
            yield
        except Exception as error:
            self.note(f"Part of {graph.name} could not be captured: {summarize(error, 200)}")
            self.lost, graph.kept = True, -1

    def write(self) -> None:
        limits = f"--max-calls is {self.max_calls} and --max-mib is {self.max_bytes // 2**20}."
        cut_short = [each for each in self.graphs if 0 <= each.kept < each.calls]
        notes = [f"{each.name}: the first {each.kept} of {each.calls} calls were kept. {limits}" for each in cut_short]
        head = {"version": SUITE_VERSION, "notes": self.notes + notes}
        head["partial"] = self.lost or any(not each.kept for each in cut_short)
        lines = _pairs(head)
        for case in (case for graph in self.graphs for case in graph.cases):
            lines += ["", "[[hunt]]", *_pairs({key: value for key, value in case.items() if value not in ([], {})})]
        (self.folder / "suite.toml").write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [
        f"{key if re.fullmatch(r'[A-Za-z_]+', key) else _toml(key)} = {_toml(value)}" for key, value in table.items()
    ]


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(_pairs(value))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
