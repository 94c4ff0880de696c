"""The search against bugs that are formulas over node ids. No torch, and no compiler, is involved."""

import subprocess
import sys
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_minimize.outcome import Effect, Gap, Outcome, Status
from trt_minimize.search.driver import Search
from trt_minimize.search.problem import Progress, Topology
from trt_minimize.search.shrink import shrink

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
RIGHT, WRONG, BROKEN = Outcome(Status.MATCH), Outcome(Status.MISMATCH), Outcome(Status.ERROR)
SLOW, NO_MEMORY = Outcome(Status.TIMEOUT, message="no answer"), Outcome(Status.UNKNOWN, message="out of memory")


class Formula:
    """An oracle for which a graph fails as `bug(nodes)` says. It counts the distinct builds asked of it."""

    is_users_graph, allows_reproduction = True, False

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

    def left(self, whole):
        return frozenset()

    def verify(self, held, attempt=0):
        return self.probe(self.everything - held, attempt)

    def scan(self, pack):
        outcomes = [self.bug(frozenset([node])) for node in pack]
        return self.answer(tuple(pack), BROKEN if BROKEN in outcomes else outcomes)

    def rank(self, errors, failure):
        return None

    def wrong_fusions(self):
        return ()

    def only_rounds(self, producers, consumer):
        return False


def any_of(faults):
    """`faults` maps sets of nodes to how a graph that holds one fails. A failed build comes before a wrong value."""

    def bug(nodes):
        outcomes = [outcome for fault, outcome in faults.items() if fault <= nodes]
        return BROKEN if BROKEN in outcomes else WRONG if outcomes else RIGHT

    return bug


def search(size, bug, producers=None, families=None, oracle=None):
    producers = producers or [frozenset([node - 1] if node else []) for node in range(size)]
    oracle = oracle or Formula(size, bug)
    hunt = Search(Topology(producers, [1.0] * size, families or ["op"] * size), oracle, range(size), Progress())
    hunt.auto()
    return hunt.findings(), len(oracle.builds)


def is_complete(found):
    return found.is_settled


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
    assert is_complete(found) and not found.latent and not found.unscanned


class SlowVerdict(Formula):
    """The user's build is still running until `lead` builds have been asked for, or until it is waited for."""

    def __init__(self, size, bug, lead):
        super().__init__(size, bug)
        self.lead, self.verdict, self.before_verdict = lead, Future(), None
        self.verdict.set_running_or_notify_cancel()
        self.verdict.result = lambda: self.finish() or bug(self.everything)

    def finish(self):
        if not self.verdict.done():
            self.before_verdict = len(self.builds)
            self.verdict.set_result(None)

    def answer(self, build, value):
        if len(self.builds) >= self.lead:
            self.finish()
        return super().answer(build, value)

    def whole(self, attempt=0):
        return super().whole(attempt) if attempt else self.verdict


@quick
@given(graphs_with_faults(), st.integers(0, 60))
def test_when_the_verdict_comes_changes_no_answer(case, lead):
    size, producers, faults = case
    slow = SlowVerdict(size, any_of(faults), lead)
    assert search(size, None, producers, oracle=slow)[0] == search(size, any_of(faults), producers)[0]


def test_pair_is_not_blamed_if_only_the_users_own_build_fails():
    class OwnBuild(Formula):
        def whole(self, attempt=0):
            return self.answer("whole", WRONG)

    oracle = OwnBuild(40, lambda nodes: WRONG if {20, 21} <= nodes and len(nodes) < 30 else RIGHT)
    found, _ = search(40, None, oracle=oracle)
    assert not found.culprits and not is_complete(found)


def test_pair_is_narrowed_down_before_the_verdict():
    slow = SlowVerdict(300, any_of({frozenset([150, 151]): WRONG}), lead=1000)
    found, builds = search(300, None, oracle=slow)
    assert [each.nodes for each in found.culprits] == [{150, 151}] and builds - slow.before_verdict <= 4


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


def layers(count, faulty):
    """A mask, and then layers of 20 nodes. In a faulty one, five nodes and the mask cannot be built together."""
    size = 1 + 20 * count
    producers = [frozenset([node - 1, 0] if node % 20 == 6 else [node - 1] if node else []) for node in range(size)]
    faults = {frozenset([0, *range(20 * at + 3, 20 * at + 8)]): BROKEN for at in faulty}
    return size, producers, ["mask", *(f"op{node % 20}" for node in range(1, size))], faults


@pytest.mark.parametrize("faulty", [range(24), [0, 1, 5, 23]])
def test_fault_of_one_layer_is_tried_in_the_others(faulty):
    size, producers, families, faults = layers(24, faulty)
    found, builds = search(size, any_of(faults), producers, families)
    assert {each.nodes for each in found.culprits} == faults.keys() and is_complete(found)
    assert builds <= search(size, any_of(dict([faults.popitem()])), producers, families)[1] + 70


def test_fault_is_tried_in_layers_that_follow_another_op():
    size, producers, families, _ = layers(8, [])
    faults = {frozenset(range(20 * at + 7, 20 * at + 12)): WRONG for at in range(4)}
    alike = search(size, any_of(faults), producers, families)[1]
    found, builds = search(size, any_of(faults), producers, [*families[:7], "stem", *families[8:]])
    assert {each.nodes for each in found.culprits} == faults.keys() and builds <= alike + 2


def test_copy_that_fails_with_fewer_nodes_is_searched_by_itself():
    size, producers, families, _ = layers(4, [])
    faults = {frozenset([3, 4, 5]): WRONG, frozenset([23, 24, 25]): WRONG, frozenset([43, 44]): WRONG}
    found, _ = search(size, any_of(faults), producers, families)
    assert {each.nodes for each in found.culprits} == faults.keys() and is_complete(found)


def test_search_starts_at_the_module_that_the_message_names():
    def largest_probe(message):
        oracle = Formula(2000, lambda nodes: Outcome(Status.ERROR, message=message) if {1503, 1507} <= nodes else RIGHT)
        labels = [(f"block.{node // 10}", f"add_{node}") for node in range(2000)]
        topology = Topology([frozenset()] * 2000, [1.0] * 2000, list(map(str, range(2000))), labels=labels)
        oracle.scan = lambda pack: oracle.answer(None, [RIGHT] * len(pack))
        (hunt := Search(topology, oracle, range(2000), Progress())).auto()
        assert blamed(hunt.findings()) == [{1503, 1507}]
        return max(len(build[0]) for build in oracle.builds if build and len(build[0]) < 1900)

    assert largest_probe("[ELEMENTWISE]-[aten_ops.add]-[block.150/add_7]: bad types") <= 128 < largest_probe("no")
    assert largest_probe("a misleading message about [block.20/add_7]") > 128


def test_match_is_not_followed_by_a_long_search():
    found, builds = search(700, lambda nodes: BROKEN if len(nodes) == 1 and min(nodes) % 9 == 0 else RIGHT)
    assert is_complete(found) and builds <= 20 and {9, 693} <= {min(each.nodes) for each in found.unscanned}


def test_builds_that_were_started_for_a_failure_are_dropped_after_a_match():
    oracle = SlowVerdict(60, lambda nodes: WRONG if len(nodes) == 1 and min(nodes) % 9 == 0 else RIGHT, lead=1000)
    queued = []
    oracle.verify = lambda held, attempt=0: queued.append(Future()) or queued[-1]
    found, _ = search(60, None, oracle=oracle)
    assert is_complete(found) and queued and all(each.cancelled() for each in queued)


def test_crash_of_a_pair_is_found_beside_many_wrong_nodes():
    crash = Outcome(Status.CRASH)
    found, _ = search(300, lambda nodes: crash if {151, 152} <= nodes else WRONG if nodes & {20, 90, 200} else RIGHT)
    assert blamed(found) == [{20}, {90}, {151, 152}, {200}] and is_complete(found)


def test_node_that_fails_only_when_cut_out_is_not_blamed():
    for other in (WRONG, BROKEN):
        found, _ = search(9, lambda nodes, other=other: other if 1 in nodes else BROKEN if nodes == {6} else RIGHT)
        assert [[each.nodes for each in group] for group in (found.culprits, found.unscanned)] == [[{1}], [{6}]]
        assert is_complete(found)


def test_nodes_that_are_wrong_only_when_cut_out_are_not_listed():
    """They are of the real culprit's family, and stand elsewhere."""

    def bug(nodes):
        return WRONG if 1 in nodes or nodes in ({4}, {7}) else RIGHT

    found, _ = search(9, bug, families="abcabcaba")
    assert [[each.nodes for each in group] for group in (found.culprits, found.latent)] == [[{1}], []]
    assert is_complete(found)


def test_neighbours_that_a_cut_needs_are_not_blamed():
    for needed in ({3, 5}, {3, 5, 6}):
        found, _ = search(
            9, lambda nodes, needed=needed: RIGHT if 4 not in nodes else WRONG if needed <= nodes else BROKEN
        )
        assert [(each.nodes, each.support) for each in found.culprits] == [({4}, needed)]
        assert is_complete(found) and not found.unscanned


def test_node_that_only_turns_a_wrong_result_into_an_error_is_not_blamed():
    found, _ = search(9, lambda nodes: RIGHT if not {2, 3} <= nodes else BROKEN if 7 in nodes else WRONG)
    assert [(each.nodes, each.outcome) for each in found.culprits] == [({2, 3}, BROKEN)]


def test_failure_that_never_repeats_fails_and_blames_nobody():
    oracle = Formula(9, lambda nodes: RIGHT)
    first = oracle.answer("first", WRONG)
    oracle.whole = lambda attempt=0: oracle.probe(oracle.everything, attempt) if attempt else first
    found, _ = search(9, None, oracle=oracle)
    assert found.whole.status.failed and not found.culprits and not is_complete(found)


def blamed(found):
    return [set(each.nodes) for each in found.culprits]


def test_pair_that_fails_only_at_an_edge_is_not_blamed_beside_a_real_pair():
    found, _ = search(40, lambda nodes: WRONG if {30, 31} <= nodes or ({8, 9} <= nodes and 10 not in nodes) else RIGHT)
    assert blamed(found) == [{30, 31}] and is_complete(found)


def test_one_of_many_like_nodes_that_is_wrong_only_at_an_edge_is_not_blamed():
    found, _ = search(40, lambda nodes: WRONG if 20 in nodes or (10 in nodes and 11 not in nodes) else RIGHT)
    assert blamed(found) == [{20}] and is_complete(found)


def test_node_that_fails_only_beside_a_held_culprit_is_not_blamed():
    def bug(nodes):
        size = 0.5 * (5 in nodes) + 0.25 * (4 in nodes and 5 not in nodes)
        return Outcome(Status.MISMATCH, effect=Effect(size=size)) if size else RIGHT

    found, _ = search(9, bug)
    assert (blamed(found), [each.nodes for each in found.obstacles], is_complete(found)) == ([{5}], [{4}], False)


@pytest.mark.parametrize("most", [150, 20, 3])
def test_slow_is_not_hung(most):
    found, builds = search(200, lambda nodes: SLOW if len(nodes) > most else RIGHT)
    assert found.whole.status is Status.UNKNOWN and "--timeout is too short" in found.whole.message
    assert not found.culprits and builds < 60


def test_pair_that_hangs():
    found, _ = search(200, lambda nodes: SLOW if {70, 71} <= nodes else RIGHT)
    assert blamed(found) == [{70, 71}] and is_complete(found)


def test_hang_that_an_earlier_search_explained_is_no_slow_build():
    oracle = Formula(9, lambda _: RIGHT)
    oracle.whole = lambda attempt=0: oracle.answer("whole", SLOW)
    hunt = Search(Topology([frozenset()] * 9, [1.0] * 9, ["op"] * 9), oracle, range(9), Progress())
    hunt.evidence.explained = frozenset([SLOW.signature])
    hunt.auto()
    assert is_complete(hunt.findings())


def test_suspects_stay_suspects_when_the_whole_model_runs_out_of_memory():
    found, _ = search(9, lambda nodes: NO_MEMORY if len(nodes) == 9 else WRONG if 3 in nodes else RIGHT)
    assert (found.culprits, found.latent, [each.nodes for each in found.undecided]) == ([], [], [{3}])


@pytest.mark.parametrize("silence", [SLOW, NO_MEMORY, Outcome(Status.ERROR, message="the disk is full")])
def test_build_without_an_answer_convicts_nobody(silence):
    """Node 6 is wrong only when cut out, and the build that would show that gives no result."""

    def bug(nodes):
        if len(nodes) == 8 and 1 not in nodes:
            return silence
        return WRONG if 1 in nodes or (6 in nodes and len(nodes) < 8) else RIGHT

    found, _ = search(9, bug, families="abcdefghi")
    assert (blamed(found), is_complete(found)) == ([{1}], False)


@pytest.mark.parametrize(("error", "culprits"), [(0.5, [{3}]), (0.1, [])])
def test_only_suspect_that_gives_the_users_own_error_needs_no_build_of_our_whole_graph(error, culprits):
    def wrong(by):
        return Outcome(Status.MISMATCH, Gap(False, "relative_l2", by, 0.005, by, by))

    oracle = Formula(9, lambda nodes: BROKEN if len(nodes) == 9 else wrong(error) if 3 in nodes else RIGHT)
    oracle.is_users_graph = False
    oracle.whole = lambda attempt=0: oracle.answer("whole", wrong(0.5))
    oracle.reproduce = lambda nodes: oracle.answer("reproduce", Outcome(Status.UNKNOWN))
    assert blamed(search(9, None, oracle=oracle)[0]) == culprits


def test_wrong_result_that_makes_its_reader_raise_is_blamed():
    unlike = Outcome(Status.ERROR, message="indices must be integers")

    def bug(nodes):
        return BROKEN if 1 in nodes else unlike if {5, 6} <= nodes else WRONG if 5 in nodes else RIGHT

    found, _ = search(9, bug, families="abcdefghi")
    assert blamed(found) == [{1}, {5}] and is_complete(found)


def test_running_out_of_memory_is_no_try():
    oracle = Formula(9, any_of({frozenset([2, 3]): WRONG}))
    probe = oracle.probe
    oracle.probe = lambda nodes, attempt=0: oracle.answer(0, NO_MEMORY) if attempt == 3 else probe(nodes, attempt)
    found, _ = search(9, None, oracle=oracle)
    assert [(each.nodes, each.outcome.rate) for each in found.culprits] == [({2, 3}, None)]


def test_verification_that_runs_out_of_memory_says_so():
    found, _ = search(9, lambda nodes: WRONG if 3 in nodes else NO_MEMORY if len(nodes) == 8 else RIGHT)
    assert (blamed(found), is_complete(found)) == ([{3}], False) and "out of memory" in found.notes[0]


def test_build_error_keeps_its_signature_while_it_shrinks():
    real, other = (Outcome(Status.ERROR, message=text) for text in ("no kernel for shape [4, 8]", "bad binding"))

    def bug(nodes):
        return real if {2, 6} <= nodes else other if {1, 2} <= nodes and 3 not in nodes else RIGHT

    found, _ = search(9, bug)
    assert [(each.nodes, each.outcome) for each in found.culprits] == [({2, 6}, real)]


def test_error_whose_message_comes_and_goes_gets_no_extra_node():
    class TwoMessages(Formula):
        def probe(self, nodes, attempt=0):
            message = "wrong size" if (len(nodes) > 2) != (attempt == 2) else "undefined operand"
            return self.answer((nodes, attempt), Outcome(Status.ERROR, message=message) if {20, 21} <= nodes else RIGHT)

    found, _ = search(40, None, oracle=TwoMessages(40, lambda _: RIGHT))
    assert blamed(found) == [{20, 21}] and is_complete(found)


def test_crash_is_first_sought_beside_the_wrong_nodes():
    oracle = Formula(
        900, lambda n: Outcome(Status.CRASH) if {597, 600, 602} <= n else WRONG if n & {90, 600} else RIGHT
    )
    found, _ = search(900, None, oracle=oracle)
    assert {min(each.nodes): each.outcome.status for each in found.culprits} == {90: Status.MISMATCH, 600: Status.CRASH}
    assert not any(100 < len(build[0]) < 800 for build in oracle.builds if isinstance(build[0], frozenset))


def test_build_error_of_the_whole_model_needs_a_culprit_with_its_signature():
    """Holding the node that is wrong alone also stops the pair that it is part of."""
    found, _ = search(9, lambda nodes: BROKEN if {2, 6} <= nodes else WRONG if 2 in nodes else RIGHT)
    assert [(each.witness, each.outcome) for each in found.culprits] == [({2, 6}, BROKEN)] and is_complete(found)


@pytest.mark.parametrize(("faults", "culprits"), [({2, 6}, [{6}]), ({2}, [{2}])])
def test_node_that_the_real_build_leaves_to_pytorch_is_blamed_only_if_nothing_else_is(faults, culprits):
    oracle = Formula(9, lambda nodes: WRONG if faults & nodes else RIGHT)
    oracle.left = lambda _: frozenset([2])
    found, _ = search(9, None, oracle=oracle)
    assert (blamed(found), found.latent, is_complete(found)) == (culprits, [], True)


def test_drift_range_is_the_shortest():
    def bug(nodes):
        error = sum(0.01 for node in nodes if node < 60) + 0.39 * (99 in nodes)
        return WRONG if error > 0.605 else RIGHT

    oracle = Formula(100, bug)
    oracle.only_rounds = lambda *_: True
    found, _ = search(100, None, oracle=oracle)
    assert [(each.nodes, each.drift) for each in found.culprits] == [({99}, True)] and is_complete(found)


def test_search_imports_no_torch():
    code = "import sys, trt_minimize.search.driver, trt_minimize.search.classic; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
