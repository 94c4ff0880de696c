"""A short run of the random hunts. `make random` is the long one."""

import pytest

from random_graphs import objections, objections_by_any_way, objections_when_registered
from random_traps import METRICS, TRAPS, passed_faults


@pytest.mark.parametrize("seed", range(24))
def test_plug_in(seed):
    assert objections(seed) == {}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_registered_backend(seed):
    assert objections_when_registered(seed) == {}


@pytest.mark.parametrize("seed", range(len(TRAPS) * len(METRICS)))
def test_gross_fault_beside_an_excuse(seed):
    assert passed_faults(seed) == {}


@pytest.mark.parametrize("seed", range(16))
def test_every_way_in(seed):
    assert objections_by_any_way(seed) == {}
