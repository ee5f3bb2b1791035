"""Rows of tables that each lane reads at its own index."""

import jax.numpy as jnp
import numpy as np
import pytest

from tdjax.engines.fused import cpu
from tdjax.engines.fused.plan import Plan
from tests.engines.fused.cases import assert_same, fused, reference

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def in_lanes(monkeypatch):
    """Runs a function with a given number of runs in the lanes. Gives its results and its IR."""
    texts, compile_text = [], cpu._object_code
    monkeypatch.setattr(cpu, "_object_code", lambda t, to: texts.append(t) or compile_text(t, to))

    def run(lanes, function, *inputs):
        plan = Plan(cpu.swept_axes(inputs, 1), (0,), (), lanes, 4, 16, False)
        monkeypatch.setattr(cpu, "plan_for_cpu", lambda *_: plan)
        return fused(function, *inputs), texts[-1]

    return run


@pytest.mark.parametrize("lanes", [2, 4, 16])
def test_packed_columns_of_mixed_sizes_reach_their_lanes(lanes, in_lanes):
    rng = np.random.default_rng(0)
    kinds = ["f8", "i8", "f8", "i4", "f4", "u4", "f4", "i4", "f4", "u4"]
    tables = [rng.uniform(0, 1e6, (1, 50)).astype(kind) for kind in kinds]
    index = rng.integers(49, size=37).astype(np.uint32)

    def look(i, *columns):
        return [column[i] for column in columns], columns[3][i + 1], columns[4][i + 1]

    assert_same(in_lanes(lanes, look, index, *tables)[0], reference(look, index, *tables))


@pytest.mark.parametrize("states, fetched", [(100, False), (1000, True)])
def test_rows_of_a_large_table_are_fetched_ahead(states, fetched, in_lanes):
    rng = np.random.default_rng(0)
    tables = rng.permutation(states)[None], rng.normal(size=(1, states, 45))
    index = rng.integers(states, size=21)

    def look(i, following, rows):
        return jnp.sum(rows[following[i]] * rows[i])

    found, text = in_lanes(8, look, index, *tables)
    assert ("llvm.prefetch" in text) == fetched
    assert_same(found, reference(look, index, *tables), 1e-12)
