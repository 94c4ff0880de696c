"""Baselines, suites and the views of a report. The faults are planted."""

import json
import re
import shutil
import subprocess
import sys
from collections import OrderedDict
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

from support import TESTS, chain, cli, hunt, planted, read, run, save
from trt_minimize.report.files import schema
from trt_minimize.report.model import Entry, Report, Suite
from trt_minimize.report.table import as_text

RELEASED = TESTS.parent / "fixtures" / "reports"


def keep(result, name):
    Path(name).write_text(json.dumps(result.report))
    return name


def layers(*extra):
    blocks = {name: nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for name in (*extra, "a", "b")}
    return nn.Sequential(OrderedDict(blocks))


class TestBaseline:
    def test_new_known_and_fixed(self):
        old = keep(hunt(chain, *planted("sin", "tanh")), "old.json")
        result = hunt(chain, *planted("tanh", "exp"), "--baseline", old).found("tanh", "exp")
        assert result.field("status") == ["known", "new"] and result.names("fixed") == [["sin"]]
        assert "1 new, 1 known, 1 fixed" in result.out
        offline = cli("diff", old, keep(hunt(chain, *planted("tanh", "exp")), "new.json"), "--json", "report.json")
        assert (offline.code, offline.field("status"), offline.names("fixed")) == (1, ["known", "new"], [["sin"]])
        assert "Changed: options" in offline.out

    def test_renumbered_nodes_and_new_weights_are_not_news(self):
        old = keep(hunt(layers(), *planted("tanh_1")), "old.json")
        result = hunt(layers("first"), *planted("tanh_2"), "--baseline", old)
        assert (result.code, result.report["verdict"], result.field("status")) == (0, "fail", ["known"])

    def test_same_op_elsewhere_in_the_module_is_new(self):
        old = keep(hunt(lambda x: x.sin().sin(), *planted("sin_1")), "old.json")
        result = hunt(lambda x: x.sin().sin(), *planted("sin"), "--baseline", old)
        assert (result.code, result.field("status")) == (1, ["new", "known"])

    @pytest.mark.parametrize(("fault", "code"), [({"by": 1.025}, 0), ({"by": 1.06}, 1), ({"how": "nan"}, 1)])
    def test_error_that_grew_beyond_noise(self, fault, code):
        old = keep(hunt(chain, *planted({"at": "neg", "by": 1.02})), "old.json")
        result = hunt(chain, *planted({"at": "neg", **fault}), "--baseline", old)
        assert (result.code, result.field("worse")) == (code, [bool(code)])

    @pytest.mark.parametrize(("value", "code"), [(0.075, 0), (0.085, 1), (0.57, 1), (None, 1)])
    def test_metric_may_grow_only_by_the_loss_that_it_allows(self, value, code):
        def with_accuracy(drop, path):
            worst, other = {"metric": "kl", "value": 9.0, "allowed": 0.01}, {"metric": "accuracy", "allowed": 0.01}
            Path(path).write_text(json.dumps(found | {"error": worst, "metrics": [worst, other | {"value": drop}]}))
            return path

        found = hunt(chain, *planted("tanh")).report
        assert cli("diff", with_accuracy(0.07, "old.json"), with_accuracy(value, "new.json")).code == code

    def test_mismatch_without_a_culprit_is_known_only_if_it_is_the_same(self):
        def judge(factor, *flags):
            return run(*files, "--built", save(lambda x: chain(x) * factor, name="shipped")[0], *flags)

        files = save(chain)
        old = keep(judge(1.5), "old.json")
        assert [judge(factor, "--baseline", old).code for factor in (1.5, 1.4)] == [0, 1]

    PAIR = ({"at": "add", "with": ["mul"], "how": "raise"},)

    def test_new_build_error_around_a_known_fault(self):
        old = keep(hunt(chain, *planted("tanh")), "old.json")
        result = hunt(chain, *planted("tanh", *self.PAIR), "--baseline", old)
        assert (result.code, result.field("status")) == (1, ["new", "known"])

    def test_known_build_error_around_a_new_fault_is_not_fixed(self):
        old = keep(hunt(chain, *planted(*self.PAIR)), "old.json")
        result = hunt(chain, *planted("tanh", *self.PAIR), "--baseline", old)
        assert (result.code, result.field("status"), result.report["fixed"]) == (1, ["known", "new"], [])

    @pytest.mark.parametrize(
        "change",
        [{"failure": "build_error", "error": None, "message": "no kernel"}, {"error": {"metric": "non_finite"}}],
    )
    def test_whole_model_that_fails_worse_with_the_same_culprits(self, change):
        old = keep(result := hunt(chain, *planted("tanh")), "old.json")
        Path("new.json").write_text(json.dumps(result.report | change))
        assert cli("diff", old, old).code == 0
        result = cli("diff", old, "new.json")
        assert result.code == 1 and "The whole model" in result.out

    def test_known_build_error_with_another_message_is_worse(self):
        old = keep(hunt(chain, *planted({"at": "tanh", "how": "raise", "by": "no kernel for [4, 8]"})), "old.json")
        for message, code in (("no kernel for [2, 8]", 0), ("bad binding", 1)):
            assert hunt(chain, *planted({"at": "tanh", "how": "raise", "by": message}), "--baseline", old).code == code

    @pytest.mark.parametrize(
        "moved",
        [
            lambda: nn.Sequential(OrderedDict(model=layers())),
            lambda: nn.Sequential(*layers().children()),
            lambda: nn.Sequential(OrderedDict(model=layers(), head=nn.GELU())),
        ],
        ids=["wrapped", "renamed", "wrapped with a head"],
    )
    def test_move_or_rename_is_no_news(self, moved):
        old = keep(hunt(layers(), *planted("tanh")), "old.json")
        result = hunt(moved(), *planted("tanh"), "--baseline", old)
        assert (result.code, result.field("status"), result.report["fixed"]) == (0, ["known"] * 2, [])

    def test_one_more_copy_of_a_faulty_layer(self):
        old = keep(hunt(layers(), *planted("tanh")), "old.json")
        result = hunt(layers("first"), *planted("tanh"), "--baseline", old)
        assert (result.code, result.field("added_copy")) == (0, [True, False, False])
        assert "more of a known fault" in result.out and "Changed: the model" in result.out

    @pytest.mark.parametrize(("extra", "faults"), [((), ["tanh"]), (("first",), ["tanh_1"])])
    def test_layer_that_was_right_is_news(self, extra, faults):
        old = keep(hunt(layers(), *planted("tanh_1")), "old.json")
        assert hunt(layers(*extra), *planted(*faults), "--baseline", old).code == 1

    def test_baseline_of_another_model(self):
        old = keep(hunt(chain, *planted("tanh")), "old.json")
        result = hunt(lambda x: x.cos().tanh().abs().sqrt(), *planted("tanh"), "--baseline", old)
        assert (result.code, result.field("status"), result.report["fixed"]) == (1, ["new"], [])
        assert "it may be another" in result.out

    @pytest.mark.parametrize(("fault", "code"), [("tanh", 0), ("exp", 1)])
    def test_baseline_of_the_first_release(self, fault, code):
        faults = fault, {"at": "neg", "how": "raise"}
        assert hunt(chain, *planted(*faults), "--baseline", RELEASED / "chain.json").code == code

    @pytest.mark.parametrize("ending", [("--device", "cuda:99"), ("--time-limit", 0.001)])
    def test_only_a_finished_hunt_replaces_its_baseline(self, ending):
        before = Path(old := keep(hunt(chain, *planted("tanh")), "known.json")).read_text()
        Path(old).chmod(0o600)
        slow = planted({"at": "sin", "how": "hang"})
        result = hunt(chain, *slow, *ending, "--baseline", old, "--json", f"./{old}")
        assert result.code == 3 and "known.partial.json" in result.out
        assert Path(old).read_text() == before and read("known.partial.json")["verdict"] == "inconclusive"
        hunt(chain, "--baseline", old, "--json", old)
        assert read(old)["verdict"] == "pass" and Path(old).stat().st_mode & 0o777 == 0o600

    def test_looser_tolerance_fixes_nothing(self):
        old = keep(hunt(chain, *planted("neg")), "old.json")
        result = hunt(chain, *planted("neg"), "--baseline", old, "--atol", 100, "--markdown", "page.md")
        assert result.report["fixed"] == [] and "Changed: atol" in Path("page.md").read_text()
        hunt(chain, "--baseline", old, "--verdict-only").refused("Drop one")
        hunt(chain, "--baseline", old, "--html", old).refused("overwrite the baseline")

    def test_incomplete_hunt_fixes_nothing_and_does_not_pass(self):
        old = keep(hunt(chain, *planted("mul", "exp")), "old.json")
        result = hunt(chain, *planted("sin", "exp"), "--baseline", old, "--start", "tanh")
        assert (result.code, result.field("status"), result.report["fixed"]) == (3, ["known"], [])

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ('{"schema_version": 2}', "Upgrade"),
            ("{", "not a JSON report"),
            ("[" * 100_000, "not a JSON report"),
            ("{}", "schema_version"),
            ('{"schema_version": 1, "verdict": "fail", "complete": true, "culprits": [3]}', "culprits[0]"),
        ],
        ids=range(5),
    )
    def test_bad_report(self, text, words):
        Path("old.json").write_text(text)
        cli("show", "old.json").refused("old.json", words)


def test_bisect_skips_what_cannot_be_tested():
    files = save(chain)
    backends = [
        planted(),
        planted("tanh"),
        ["--backend", "planted:always_raises"],
        ["--backend", "nowhere:x"],
        ["--what"],
    ]
    assert [run(*files, "--bisect", "--verdict-only", *flags).code for flags in backends] == [0, 1, 125, 125, 125]


SUITE = """
[defaults]
backend = "planted:backend"
device = "cpu"

[[hunt]]
name = "healthy"
model = "model.pt2"

[[hunt]]
name = "typo"
model = "model.pt2"
precison = "fp16"

[[hunt]]
name = "missing"
model = "nowhere.pt2"

[[hunt]]
name = "faulty"
model = "model.pt2"
inputs = ["model.inputs.pt"]
options = { faults = [{ at = "tanh" }] }
"""


class TestSuite:
    @pytest.fixture(autouse=True)
    def _suite(self):
        Path("ci").mkdir()
        save(chain, name="ci/model")
        Path("ci/hunts.toml").write_text(SUITE)

    def suite(self, *flags):
        return cli("suite", "ci/hunts.toml", "--jobs", 0, "--json", "report.json", *flags)

    def test_broken_entries_do_not_stop_the_rest(self):
        result = self.suite("--jobs", 1, "--junit", "junit.xml", "--html", "page.html", "--markdown", "page.md")
        healthy, typo, missing, faulty = result.report["hunts"]
        assert (result.code, healthy["report"]["verdict"], faulty["report"]["verdict"]) == (1, "pass", "fail")
        assert "Did you mean 'precision'" in typo["error"] and "nowhere.pt2" in missing["error"]
        counts = ElementTree.parse("junit.xml").getroot().attrib
        assert (counts["tests"], counts["failures"], counts["errors"]) == ("5", "2", "2")

    def test_each_hunt_gets_the_code_in_its_own_folder(self):
        for version, op in (("v1", "cos"), ("v2", "tanh")):
            Path(f"ci/{version}").mkdir()
            Path(f"ci/{version}/network.py").write_text(f"import torch\nfunction = torch.{op}")
            code = "import torch, network, support\ndef f(): return support.Net(network.function), torch.ones(4)"
            Path(f"ci/{version}/entry.py").write_text(code)
        hunts = "".join(f'[[hunt]]\nmodel = "{version}/entry.py:f"\n' for version in ("v1", "v2", "v1"))
        Path("ci/hunts.toml").write_text(SUITE.partition("[[")[0] + 'options = {faults = [{at = "tanh"}]}\n' + hunts)
        assert [entry["report"]["verdict"] for entry in self.suite().report["hunts"]] == ["pass", "fail", "pass"]

    def test_suite_of_the_first_release(self):
        Path("ci/samples").mkdir()
        shutil.copy("ci/model.inputs.pt", "ci/samples/1.pt")
        shutil.copy(RELEASED / "chain.json", "ci/known.json")
        shutil.copy(RELEASED / "suite.toml", "ci/hunts.toml")
        hunts = self.suite().report["hunts"]
        assert [(each["name"], each["report"]["verdict"]) for each in hunts] == [
            ("half", "pass"),
            ("model.pt2", "fail"),
        ]

    def test_entry_with_a_baseline(self):
        keep(hunt(chain, *planted("tanh")), "ci/known.json")
        Path("ci/hunts.toml").write_text('[[hunt]]\nmodel = "model.pt2"\nbaseline = "known.json"\nverdict_only = true')
        self.suite("--json", "ci/known.json").refused("would overwrite an input")
        assert (result := self.suite()).code == 2 and "Drop one of the two" in result.out

    def test_file_that_is_not_utf8(self):
        Path("ci/hunts.toml").write_text(SUITE, encoding="utf-16")
        self.suite().refused("TOML must be UTF-8")

    def test_shards_cover_each_hunt_once(self):
        results = [self.suite("--shard", f"{k}/3") for k in (1, 2, 3)]
        names = [[entry["name"] for entry in result.report["hunts"]] for result in results]
        assert names == [["healthy", "faulty"], ["typo"], ["missing"]] and [r.code for r in results] == [1, 2, 2]
        self.suite("--shard", "4/3").refused("2/4")

    def test_baseline(self):
        old = keep(self.suite("--shard", "1/3"), "old.json")
        assert self.suite("--shard", "1/3", "--baseline", old).code == 0
        run("ci/model.pt2", "--baseline", old).refused("suite")

    @pytest.mark.parametrize(
        ("text", "words"), [("[[hunts]]", "Did you mean 'hunt'"), ("= 1", "not a TOML"), ("", "[[hunt]]")]
    )
    def test_bad_file(self, text, words):
        Path("ci/hunts.toml").write_text(text)
        self.suite().refused(words)


HOSTILE = "<script>alert(1)</script> [bold]x[/bold] :smile: a|b `c` *d* ![e](f) \x1b[31m \x00 \u202e \ud800 模型 שלום"


def test_text_stays_text_in_every_view():
    report = hunt(chain, *planted("tanh"), "--fix").report
    report["model"] = report["fix"]["description"] = report["culprits"][0]["message"] = HOSTILE
    report["fix"]["code"] = f"```\n{HOSTILE}"
    for node in (*report["culprits"][0]["nodes"], *report["graph"]):
        node["name"] = node["module"] = HOSTILE
    Path("saved.json").write_text(json.dumps(report))
    result = cli("show", "saved.json", "--html", "page.html", "--markdown", "page.md", "--junit", "junit.xml")
    page, markdown = (
        Path("page.html").read_text(),
        MarkdownIt("commonmark").enable("table").render(Path("page.md").read_text()),
    )
    shown = HOSTILE[: HOSTILE.index("\x1b")]
    assert result.code == 0 and shown in result.out
    assert ElementTree.parse("junit.xml").find("testsuite").get("name").startswith(shown)
    for html in (page, markdown):
        assert html.count("&lt;script&gt;" + shown[8:].replace("</script>", "&lt;/script&gt;")) >= 4
        assert not any(tag in html for tag in ("<script", "<img", "<em>"))
    for text in (result.out, page, markdown, Path("junit.xml").read_text()):
        assert "模型 שלום" in text and not set(text) & set("\x1b\x00\u202e")


def test_message_is_no_command_and_no_list():
    fault = {"at": "tanh", "how": "raise", "by": "first\n::error::boom\n  ::stop-commands::x ##[error]boom"}
    result = hunt(chain, *planted(fault)).found("tanh", kind="build_error")
    assert "boom" in result.out and not re.search(r"(?m)^\s*::|##\[", result.out)
    Path("list.json").write_text(
        json.dumps(result.report | {"notes": [], "changed": [], "message": "x"}).replace('"tanh"', '"10. x"')
    )
    cli("show", "list.json", "--markdown", "page.md")
    page = MarkdownIt().render(Path("page.md").read_text())
    assert "10. x" in page and "<ol" not in page


def test_terminal_leads_with_the_verdict_and_the_line_of_source():
    lines = hunt(chain, *planted("tanh")).out.splitlines()
    assert lines[0].startswith("FAIL: the outputs do not match PyTorch (relative L2 error ")
    assert lines[2] == "tanh gives a wrong result." and re.match(r"  support.py:\d+: return self.function", lines[3])
    assert lines[-1].startswith("Next: ") and torch.__version__ not in "".join(lines)


def test_terminal_leaves_out_only_notes_on_single_graphs():
    graphs = [Entry(f"Net graph {n}", Report(verdict="pass", notes=[f"own {n}", "shared"])) for n in range(1, 8)]
    text = as_text(Suite(hunts=graphs, script="script.py", notes=["of the script"]))
    assert re.findall(r"Note: Net graph \d: own (\d)", text) == ["1", "2", "3", "4"]
    assert all(words in text for words in ("Note: shared", "Note: of the script", "have 3 more notes"))


def test_folded_modules_name_no_innocent_one():
    model = nn.Sequential(nn.Sequential(nn.Tanh(), nn.Tanh()), nn.Sequential(nn.Sigmoid(), nn.Tanh()))
    assert "in 0.{0,1}, 1.1 gives" in hunt(model, *planted("tanh")).out


def test_html_is_one_page_with_a_plot_and_neighbours():
    hunt(chain, *planted("tanh"), "--explain", "--fix", "--html", "page.html")
    page = Path("page.html").read_text()
    assert (page.count('<circle class="node"'), page.count('<circle class="culprit"')) == (5, 1)
    assert all(part in page for part in ('box node">mul', 'box culprit">tanh', 'box node">add', "Cause: ", "apply_fix"))
    assert "src=" not in page and "http://" not in page and "https://" not in page


def test_show_gives_the_same_views_as_the_hunt():
    first = hunt(chain, *planted("tanh"), "--explain", "--fix", "--markdown", "first.md")
    second = cli("show", keep(first, "saved.json"), "--markdown", "second.md", "--json", "report.json")
    assert (second.out, second.report) == (first.out, first.report)
    assert Path("first.md").read_text() == Path("second.md").read_text()


def test_help_show_and_diff_import_no_torch():
    old = keep(hunt(chain, *planted("tanh")), "old.json")
    code = f"""
import sys
from trt_minimize.cli import main
codes = [main(words) for words in (["--help"], ["show", {old!r}, "--html", "x"], ["diff", {old!r}, {old!r}])]
sys.exit(codes != [0, 0, 0] or "torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_shipped_schema_is_current():
    shipped = (resources.files("trt_minimize.report") / "schema.json").read_text()
    assert json.loads(shipped) == schema(), "run `make schema`"


def test_stored_reports_of_real_tensorrt_open_whole():
    """Format version 1, from Torch-TensorRT 2.13 and 2.11 on a GPU. Never regenerate these."""
    old, new = (TESTS.parent / f"fixtures/reports/suite-{version}.json" for version in ("2.13", "2.11"))

    def holds(whole, part):
        if isinstance(part, dict):
            return all(holds(whole[key], value) for key, value in part.items())
        return all(map(holds, whole, part)) and len(whole) == len(part) if isinstance(part, list) else whole == part

    for path in (old, new):
        assert holds(cli("show", path, "--json", "report.json").report, read(path))
    result = cli("diff", old, new, "--json", "report.json")
    found = [
        [(c["nodes"][0]["op"], c["status"]) for c in hunt["report"]["culprits"]] for hunt in result.report["hunts"]
    ]
    attention, pool = "aten.scaled_dot_product_attention.default", "aten.adaptive_avg_pool2d.default"
    assert (result.code, found) == (1, [[(attention, "new")] * 12, [(pool, "known")], []])
    assert "torch_tensorrt: 2.13.0 -> 2.11.0" in result.out
    assert cli("diff", new, old).code == 0
