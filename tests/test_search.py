"""The search against bugs that are formulas over node ids. No torch, and no compiler, is involved."""

import subprocess
import sys
from concurrent.futures import Future

from hypothesis import given, settings
from hypothesis import strategies as st

from trt_minimize.outcome import Outcome, Status
from trt_minimize.search.auto import Search
from trt_minimize.search.problem import Progress, Topology
from trt_minimize.search.shrink import shrink

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
RIGHT, WRONG, BROKEN = Outcome(Status.MATCH), Outcome(Status.MISMATCH, spoils=True), Outcome(Status.ERROR)


class Formula:
    """An oracle for which a graph fails as `bug(nodes)` says. It counts the distinct builds asked of it."""

    def __init__(self, size, bug):
        self.everything, self.bug, self.builds = frozenset(range(size)), bug, set()

    def answer(self, build, value):
        self.builds.add(build)
        future = Future()
        future.set_result(value)
        return future

    def probe(self, nodes, attempt=0):
        return self.answer((nodes, attempt), self.bug(nodes))

    def whole(self, attempt=0):
        return self.probe(self.everything, attempt)

    def verify(self, held, attempt=0):
        return self.probe(self.everything - held, attempt)

    def scan(self, pack):
        outcomes = [self.bug(frozenset([node])) for node in pack]
        return self.answer(tuple(pack), BROKEN if BROKEN in outcomes else outcomes)

    def only_rounds(self, producers, consumer):
        return False


def any_of(faults):
    """`faults` maps sets of nodes to how a graph that holds one fails. A failed build comes before a wrong value."""

    def bug(nodes):
        outcomes = [outcome for fault, outcome in faults.items() if fault <= nodes]
        return BROKEN if BROKEN in outcomes else WRONG if outcomes else RIGHT

    return bug


def search(size, bug, producers=None, families=None):
    producers = producers or [frozenset([node - 1] if node else []) for node in range(size)]
    oracle = Formula(size, bug)
    hunt = Search(Topology(producers, [1.0] * size, families or ["op"] * size), oracle, range(size), Progress())
    hunt.auto()
    return hunt.found, len(oracle.builds)


@st.composite
def graphs_with_faults(draw):
    size = draw(st.integers(1, 80))
    producers = [
        draw(st.frozensets(st.integers(0, node - 1), max_size=2)) if node else frozenset() for node in range(size)
    ]
    free, faults = list(draw(st.permutations(range(size)))), {}
    for width in draw(st.lists(st.integers(1, 3), max_size=4)):
        if len(free) >= width:
            faults[frozenset(free.pop() for _ in range(width))] = draw(st.sampled_from([WRONG, BROKEN]))
    return size, producers, faults


@quick
@given(graphs_with_faults())
def test_finds_exactly_the_planted_faults(case):
    size, producers, faults = case
    found, _ = search(size, any_of(faults), producers, families=[f"op{node % 3}" for node in range(size)])
    assert {finding.nodes: finding.outcome for finding in found.culprits} == faults
    assert found.complete and not found.latent and not found.unscanned


@quick
@given(st.integers(1, 12), st.randoms(use_true_random=False))
def test_shrink_leaves_no_node_to_drop_whatever_the_predicate(size, random):
    known = {frozenset(range(size)): True, frozenset(): False}

    def holds(nodes):
        return known.setdefault(nodes, random.random() < 0.4)

    smallest = shrink(range(size), lambda sets: next((at for at, nodes in enumerate(sets) if holds(nodes)), None))
    assert holds(smallest) and not any(holds(smallest - {node}) for node in smallest)


@settings(quick, max_examples=15)
@given(st.frozensets(st.integers(0, 2999), min_size=1, max_size=2), st.sampled_from([WRONG, BROKEN]))
def test_builds_among_3000_nodes(fault, outcome):
    found, builds = search(3000, any_of({fault: outcome}))
    assert [finding.nodes for finding in found.culprits] == [fault]
    assert builds <= (120 if len(fault) == 1 else 200)


def test_node_that_fails_only_when_cut_out_is_not_blamed():
    for other in (WRONG, BROKEN):
        found, _ = search(9, lambda nodes, other=other: other if 1 in nodes else BROKEN if nodes == {6} else RIGHT)
        assert [[each.nodes for each in group] for group in (found.culprits, found.unscanned)] == [[{1}], [{6}]]
        assert found.complete


def test_nodes_that_are_wrong_only_when_cut_out_are_latent():
    """They are of the real culprit's family, and stand elsewhere."""

    def bug(nodes):
        return WRONG if 1 in nodes or nodes in ({4}, {7}) else RIGHT

    found, _ = search(9, bug, families="abcabcaba")
    assert [[each.nodes for each in group] for group in (found.culprits, found.latent)] == [[{1}], [{4}, {7}]]
    assert found.complete


def test_neighbours_that_a_cut_needs_are_not_blamed():
    for needed in ({3, 5}, {3, 5, 6}):
        found, _ = search(
            9, lambda nodes, needed=needed: RIGHT if 4 not in nodes else WRONG if needed <= nodes else BROKEN
        )
        assert [(each.nodes, each.support) for each in found.culprits] == [({4}, needed)]
        assert found.complete and not found.unscanned


def test_node_that_only_turns_a_wrong_result_into_an_error_is_not_blamed():
    found, _ = search(9, lambda nodes: RIGHT if not {2, 3} <= nodes else BROKEN if 7 in nodes else WRONG)
    assert [(each.nodes, each.outcome) for each in found.culprits] == [({2, 3}, BROKEN)]


def test_failure_that_never_repeats_fails_and_blames_nobody():
    oracle = Formula(9, lambda nodes: RIGHT)
    first = oracle.answer("first", WRONG)
    oracle.whole = lambda attempt=0: oracle.probe(oracle.everything, attempt) if attempt else first
    hunt = Search(Topology([frozenset()] * 9, [1.0] * 9, ["op"] * 9), oracle, range(9), Progress())
    hunt.auto()
    assert hunt.found.whole.status.failed and hunt.found.whole.rate
    assert not hunt.found.culprits and not hunt.found.complete


def test_search_imports_no_torch():
    code = "import sys, trt_minimize.search.auto, trt_minimize.search.classic; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
