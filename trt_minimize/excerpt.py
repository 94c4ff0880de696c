"""Our own functions and classes as code that runs without this package, for reproducers and printed fixes."""

import ast
import inspect
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from typing import Any


@dataclass(frozen=True)
class Excerpt:
    imports: tuple[str, ...]  # of other packages
    code: str


def excerpt(*wanted: Any) -> Excerpt:
    """The source of `wanted` and of all that they name, in the order of their modules."""
    imports: set[str] = set()
    taken: dict[str, set[_Definition]] = defaultdict(set)
    modules = TopologicalSorter[str]()
    pending = [(each.__module__, each.__name__) for each in wanted]
    while pending:
        module, name = pending.pop()
        modules.add(module)
        match _top_level(module).get(name):
            case _Import(str(source)) if source.partition(".")[0] == __package__:
                modules.add(module, source)
                pending.append((source, name))
            case _Import(_, line):
                imports.add(line)
            case _Definition(_, _, reads) as definition if definition not in taken[module]:
                taken[module].add(definition)
                pending += ((module, each) for each in reads)

    parts = ("".join(each.text for each in sorted(taken[module])) for module in modules.static_order())
    code = "\n\n\n".join(part.strip() for part in parts if part)
    return Excerpt(tuple(sorted(imports, key=lambda line: (line.startswith("from"), line))), code)


@dataclass(frozen=True)
class _Import:
    source: str | None  # the module that it is taken from
    line: str


@dataclass(frozen=True, order=True)
class _Definition:
    start: int
    text: str  # with the comments and blank lines before it
    reads: tuple[str, ...]


@cache
def _top_level(module: str) -> dict[str, _Import | _Definition]:
    """The statement that binds each of a module's names."""
    source = inspect.getsource(sys.modules[module])
    lines, start = source.splitlines(keepends=True), 0
    bound: dict[str, _Import | _Definition] = {}
    for statement in ast.parse(source).body:
        names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
        reads = tuple(sorted({each.id for each in names}))
        definition = _Definition(start, "".join(lines[start : statement.end_lineno]), reads)
        start = statement.end_lineno or start
        match statement:
            case ast.Import(aliases):
                for each in aliases:
                    bound[each.asname or each.name.partition(".")[0]] = _Import(None, f"import {ast.unparse(each)}")
            case ast.ImportFrom(origin, aliases):
                for each in aliases:
                    bound[each.asname or each.name] = _Import(origin, f"from {origin} import {ast.unparse(each)}")
            case ast.FunctionDef(name) | ast.ClassDef(name):
                bound[name] = definition
            case ast.Assign() | ast.AnnAssign():
                bound |= {each.id: definition for each in names if isinstance(each.ctx, ast.Store)}
    return bound
