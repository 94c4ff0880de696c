"""The view for a CI system's test tab: a suite for each hunt, with a case for its verdict and one for each culprit."""

from xml.etree import ElementTree as Xml

from trt_minimize.report import summary, wording
from trt_minimize.report.model import Culprit, Entry, Report, Suite, entries
from trt_minimize.report.wording import printable

_COUNTS = {"tests": ".//testcase", "failures": ".//failure", "errors": ".//error", "skipped": ".//skipped"}


def to_junit(result: Report | Suite) -> str:
    root = Xml.Element("testsuites", name="trt-minimize")
    root.extend(map(_suite, entries(result)))
    if isinstance(result, Suite) and result.partial:
        root.append(_suite(Entry("the script", error=" ".join(result.notes))))
    for element in (root, *root):
        element.attrib.update({name: str(len(element.findall(path))) for name, path in _COUNTS.items()})
    Xml.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + Xml.tostring(root, encoding="unicode") + "\n"


def _suite(entry: Entry) -> Xml.Element:
    report = entry.report
    suite = Xml.Element("testsuite", name=printable(entry.name), time=f"{report.stats.seconds if report else 0:.2f}")

    def case(name: str, result: str | None, message: str, text: str = "") -> None:
        element = Xml.SubElement(suite, "testcase", classname=printable(entry.name), name=printable(name))
        if result:
            Xml.SubElement(element, result, message=printable(message)).text = printable(text)

    if report is None:
        case("whole model", "error", entry.error or "")
        return suite
    result = {0: None, 1: "failure"}.get(report.exit_code, "error")
    case("whole model", result, wording.verdict(report), "\n".join(summary.lines(report)))
    for culprit in report.culprits:
        known = culprit.status == "known" and not culprit.worse
        what = f"{culprit.kind}: {wording.describe_error(culprit.error) or culprit.message}"
        nodes = "\n".join(f"{n.name} {n.op} {n.module} {n.source or ''}".strip() for n in culprit.nodes)
        case(_name(culprit), "skipped" if known else "failure", f"known {what}" if known else what, nodes)
    for culprit in report.fixed or ():
        case(_name(culprit), None, "")
    return suite


def _name(culprit: Culprit) -> str:
    """Stable across runs, so that a CI system can follow one fault."""
    ends = culprit.nodes if len(culprit.nodes) < 3 else [culprit.nodes[0], culprit.nodes[-1]]
    return " .. ".join(f"{node.module or 'model'}: {node.op} #{node.occurrence}" for node in ends) or str(culprit.stage)
