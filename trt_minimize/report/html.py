"""The view for a browser: one page that needs nothing else. The geometry is here; the template has the rest."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
from markupsafe import Markup

from trt_minimize.report import advice, candidates, summary, wording
from trt_minimize.report.model import Culprit, Entry, Fix, GraphNode, Report, Suite, entries
from trt_minimize.report.rows import HEADINGS, sections

WIDTH, HEIGHT = 960, 280
LEFT, RIGHT, TOP, BOTTOM = 64, 16, 16, 40
_FLOOR, _CEILING = 1e-8, 1e3  # errors beyond these are drawn on the edge
_MOST_NEIGHBOURS, _MOST_NODES = 4, 6


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    role: str  # "culprit", "latent", "chosen" or "node"
    label: str


@dataclass(frozen=True)
class Plot:
    points: list[Point]  # with the culprits last, so that they are drawn on top
    band: str  # the SVG polygon under each node's allowance
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, float]]
    radius: float


def to_html(result: Report | Suite) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trt_minimize.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    frame = {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": WIDTH - RIGHT, "bottom": HEIGHT - BOTTOM}
    return environment.get_template("page.html.jinja").render(
        entries=sorted(entries(result), key=_urgency),
        title=getattr(result, "script", None) or "Suite",
        notes=result.notes if isinstance(result, Suite) else (),
        is_suite=isinstance(result, Suite),
        frame=frame,
        wording=wording,
        summary=summary,
        advice=advice,
        sections=sections,
        HEADINGS=HEADINGS,
        plot=plot,
        around=around,
        trade_off=trade_off,
        candidates=candidates,
        speed_against_error=speed_against_error,
        name=breakable,
    )


def breakable(text: str) -> Markup:
    """A long name may wrap after a dot or an underscore, and nowhere else."""
    return Markup("<wbr>").join(re.split(r"(?<=[^\W\d][._])(?=[^\W\d])|(?<=\d\.)(?=[^\W\d])", wording.printable(text)))


def plot(report: Report) -> Plot | None:
    nodes = report.graph
    if not nodes:
        return None
    roles = {node.aten_name: "latent" for each in report.latent for node in each.nodes}
    roles |= {node.aten_name: "culprit" for each in report.culprits for node in each.nodes}
    errors = [value for node in nodes for value in (node.error, node.allowed) if value]
    top = math.ceil(math.log10(min(max([1.0, *errors]), _CEILING)) + 0.01)
    bottom = round(math.log10(_FLOOR))

    def x(index: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * (index + 0.5) / len(nodes), 1)

    def y(error: float) -> float:
        exponent = min(math.log10(max(error, _FLOOR)), top)
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (top - exponent) / (top - bottom), 1)

    points, band = [], [(x(-0.5), y(0))]
    for index, node in enumerate(nodes):
        role = roles.get(node.aten_name, "node")
        if node.error is not None or role != "node":  # a failure with no finite error goes on the top edge
            shown = "no finite error" if node.error is None else f"error {node.error:.2g}"
            height = y(math.inf if node.error is None else node.error)
            points.append(Point(x(index), height, role, f"{node.name} ({wording.short_op(node.op)}): {shown}"))
        if node.allowed is not None and y(node.allowed) != band[-1][1]:
            band += [(x(index - 0.5), band[-1][1]), (x(index - 0.5), y(node.allowed))]
    band += [(x(len(nodes) - 0.5), band[-1][1]), (x(len(nodes) - 0.5), y(0))]
    step = next(s * 10**e for e in range(9) for s in (1, 2, 5) if len(nodes) <= 12 * s * 10**e)
    return Plot(
        points=sorted(points, key=lambda point: ("node", "latent", "culprit").index(point.role)),
        band=" ".join(f"{px},{py}" for px, py in band),
        y_ticks=[(y(10.0**e), f"1e{e}" if e > bottom else f"≤1e{e}") for e in range(bottom, top + 1, 2)],
        x_ticks=[(x(index), index) for index in range(0, len(nodes), step)],
        radius=3.5 if len(nodes) < 100 else 2 if len(nodes) < 1000 else 1.2,
    )


def trade_off(fix: Fix) -> Plot | None:
    """The model's error against the share of its nodes in fp32."""
    tried = [
        (100 * share, error, "node", f"{share:.0%} in fp32: error {error:.2g}") for share, error in fix.tried_in_fp32
    ]
    return _errors_against(tried, fix.error_after.allowed if fix.error_after else None, range(0, 101, 20))


def speed_against_error(report: Report) -> Plot | None:
    """Each precision's error against its latency."""
    timed = [(each, each.error_held_out or each.error_searched) for each in report.candidates if each.latency_ms]
    points = [
        (
            each.latency_ms or 0,
            error.value or 0,
            "chosen" if each.chosen else "node",
            ": ".join(candidates.cells(each)[::3]),
        )
        for each, error in timed
        if error
    ]
    step = float(f"{max((ms for ms, *_ in points), default=0) * 1.5 / 5:.1g}")
    allowed = next((error.allowed for _, error in timed if error), None)
    return _errors_against(points, allowed, [float(f"{step * at:.3g}") for at in range(6)])


def _errors_against(
    points: Sequence[tuple[float, float, str, str]], allowed: float | None, ticks: Sequence[float]
) -> Plot | None:
    """Each point is a place on the axis of `ticks`, an error, a role and a label."""
    if not points or not allowed:
        return None
    exponents = [math.log10(max(error, _FLOOR)) for error in (allowed, *(error for _, error, *_ in points))]
    top, bottom = math.floor(max(exponents)) + 1, math.ceil(min(exponents)) - 1

    def x(place: float) -> float:
        return round(LEFT + 10 + (WIDTH - LEFT - RIGHT - 30) * place / ticks[-1], 1)

    def y(error: float) -> float:
        return round(TOP + (HEIGHT - TOP - BOTTOM) * (top - math.log10(max(error, _FLOOR))) / (top - bottom), 1)

    corners = (LEFT, HEIGHT - BOTTOM), (LEFT, y(allowed)), (WIDTH - RIGHT, y(allowed)), (WIDTH - RIGHT, HEIGHT - BOTTOM)
    return Plot(
        points=[Point(x(place), y(error), role, label) for place, error, role, label in points],
        band=" ".join(f"{px},{py}" for px, py in corners),
        y_ticks=[(y(10.0**e), f"1e{e}") for e in range(max(bottom, round(math.log10(_FLOOR))), top + 1)],
        x_ticks=[(x(tick), tick) for tick in ticks],
        radius=4.5,
    )


def around(report: Report, culprit: Culprit) -> list[tuple[str, list[GraphNode], int]]:
    """Columns of (role, nodes shown, how many more): what feeds the culprit, its own nodes, and what reads it.

    A node of the culprit stands to the right of those that it reads.
    """
    by_name = {node.aten_name: node for node in report.graph}
    own = [by_name[node.aten_name] for node in culprit.nodes if node.aten_name in by_name]
    depths: dict[str, int] = {}
    for node in own:
        depths[node.aten_name] = max((depths[name] + 1 for name in node.inputs if name in depths), default=0)
    steps = [[node for node in own if depths[node.aten_name] == depth] for depth in sorted(set(depths.values()))]
    chain = [("culprit", nodes, _MOST_NODES) for nodes in steps]
    if len(steps) > _MOST_NODES:
        hidden = [node for nodes in steps[_MOST_NODES - 2 : -1] for node in nodes]
        chain[_MOST_NODES - 2 : -1] = [("culprit", hidden, 0)]
    read = dict.fromkeys(name for node in own for name in node.inputs if name not in depths)
    before = [by_name.get(name) or GraphNode(name, name, "input") for name in read]
    after = [node for node in report.graph if node.aten_name not in depths and depths.keys() & set(node.inputs)]
    columns = ("node", before, _MOST_NEIGHBOURS), *chain, ("node", after, _MOST_NEIGHBOURS)
    return [(role, nodes[:most], max(0, len(nodes) - most)) for role, nodes, most in columns if nodes and own]


def _urgency(entry: Entry) -> tuple[bool, int, bool]:
    """What fails the run comes first, then what a baseline excuses, then what passed."""
    return not entry.exit_code, entry.exit_code, bool(entry.report and entry.report.verdict == "pass")
