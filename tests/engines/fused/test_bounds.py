"""The range of an integer expression holds every value that it can take."""

import itertools

import numpy as np
import pytest

from tdjax.engines.fused import bounds
from tdjax.engines.fused.graph import Graph

OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": lambda a, b: (a.view("u1") << b.view("u1")).view(a.dtype),
    "rem": lambda a, b: np.where(b == 0, a, np.fmod(a, b)),
    "div": lambda a, b: np.where(b == 0, ~(0 * a), (a - np.fmod(a, b)) // b),
    "shift_right_logical": lambda a, b: (a.view("u1") >> b.view("u1")).view(a.dtype),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


@pytest.mark.parametrize("dtype", [np.dtype("i1"), np.dtype("u1")])
@pytest.mark.parametrize("name", OPERATIONS)
def test_bounds_hold_every_result(name, dtype):
    ends = np.unique(np.array([-128, -3, 0, 1, 2, 5, 127]).astype(dtype)).tolist()
    ranges = list(itertools.combinations_with_replacement(ends, 2))
    for pair in itertools.product(ranges, repeat=2):
        a, b = (np.arange(low, high + 1).astype(dtype) for low, high in pair)
        with np.errstate(all="ignore"):
            results = OPERATIONS[name](a[:, None], b[None])
        low, high = bounds.of_operation(name, results.dtype, pair)
        assert low <= results.min() and results.max() <= high, pair


def test_an_index_that_must_fit_is_not_clamped():
    graph = Graph(16)
    word = graph.load(graph.buffer(np.uint32(0), [0], 0), ()).at(())
    tile = graph.op("add", graph.op("div", graph.op("min", word, 239), 16), 100)
    index = graph.op("convert", tile, dtype=np.int32)
    assert graph.clamp(index, 114) is index
    assert graph.clamp(index, 113) is not index
