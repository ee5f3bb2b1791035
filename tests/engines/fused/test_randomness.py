"""`jax.random` in the kernel gives JAX's own bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

from tdjax.engines.fused.expressions import Unsupported, everything_under
from tdjax.engines.fused.lowering import lower_program
from tests.engines.fused.cases import assert_same, fused, program_of, reference

pytestmark = pytest.mark.usefixtures("x64")

SEEDS = np.array([0, 1, -1, 7, 2**32 + 5, -(2**63), 2**63 - 1, 42, 99])


def keys_and_bits(seed):
    key, constant = random.key(seed), random.split(random.key(3))
    keys = random.split(key, (3, 7))
    derived = {
        "seeded": jnp.stack([key, random.key(seed.astype(jnp.int32))]),
        "split": keys,
        "folded": random.fold_in(random.clone(key), seed.astype(jnp.uint32)),
        "picked": jnp.where(seed > 0, keys[seed % 3, 1], constant[seed % 2]),
        "replaced": constant.at[seed % 2].set(key),
    }
    widths = [(8, (7,)), (16, (3,)), (32, ()), (32, (19,)), (64, (2, 2))]
    return jax.tree.map(random.key_data, derived) | {
        "raw": random.split(random.key_data(key)),
        "equal": key == random.key(7),
        **{f"{n} {shape}": random.bits(key, shape, f"uint{n}") for n, shape in widths},
    }


@pytest.mark.parametrize("partitionable", [True, False])
def test_keys_and_bits_are_those_of_jax(partitionable):
    with jax.threefry_partitionable(partitionable):
        assert_same(fused(keys_and_bits, SEEDS), reference(keys_and_bits, SEEDS))


def distributions(seed):
    key, chances = random.key(seed), jnp.array([0.1, 0.0, 0.5, 0.4])
    return {
        "uniform": random.uniform(key, (2,), minval=-0.6, maxval=0.4),
        "normal": random.normal(key, (20,)),
        "randint": random.randint(key, (), -3, seed % 9),
        "bernoulli": random.bernoulli(key, 0.3),
        "categorical": random.categorical(key, jnp.log(chances)),
        "choice": random.choice(key, jnp.array([4, 5, 9])),
        "weighted": random.choice(key, 4, p=chances),
        "distinct": random.choice(key, 6, (2,), replace=False),
        "distinct and weighted": random.choice(key, 4, (2,), replace=False, p=chances),
        "shuffled": random.permutation(key, 40),
    }


def test_distributions_are_those_of_jax():
    seeds = np.arange(300)
    assert_same(fused(distributions, seeds), reference(distributions, seeds), 1e-12)


@pytest.mark.parametrize("dtype, tolerance", [("f4", 1e-6), ("f8", 1e-14)])
def test_the_normal_quantile_follows_xla_into_the_tails(dtype, tolerance):
    # XLA rounds the square, so only arguments with exact squares have one right answer.
    near = 1 - 2.0 ** -np.arange(np.finfo(dtype).nmant // 2 + 1)
    x = np.concatenate([near, -near, [1, -1, 2, np.nan]]).astype(dtype)
    assert_same(fused(jax.lax.erf_inv, x), reference(jax.lax.erf_inv, x), tolerance)


def test_a_draw_that_nothing_uses_is_not_computed():
    def count(draws):
        def step(now, seed):
            return now + random.uniform(random.split(random.key(seed), draws)[0], (draws,))[0]

        program = program_of(lambda _: jnp.zeros(()), step, [SEEDS])
        return len(list(everything_under(lower_program(program, 16).step)))

    assert count(9) == count(1)


def test_other_generators_are_declined():
    with pytest.raises(Unsupported, match="keys are key<rbg>"):
        fused(lambda seed: random.uniform(random.key(seed, impl="rbg")), SEEDS)
