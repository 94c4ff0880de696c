"""A short run of `random_graphs`. `make random` is the long one."""

import pytest

from random_graphs import objections


@pytest.mark.parametrize("seed", range(24))
def test_no_false_pass_no_innocent_node_and_no_miss_called_complete(seed):
    assert {name: detail for name, detail in objections(seed).items() if name != "incomplete"} == {}
