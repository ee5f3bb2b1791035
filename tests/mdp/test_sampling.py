import jax
import numpy as np
import pytest
from scipy import stats

from tdjax import Problem, Sweep, problems, sample
from tdjax._base.sweep import select
from tdjax.markov.structure import stationary_distribution
from tdjax.mdp.joining import as_problem
from tdjax.mdp.sampling import Picker
from tests import chains

GARNET = problems.garnet(6, 2, 3, features=2, reward_std=0.5)
walk = jax.jit(chains.walk, static_argnums=2)


def raw(seed):
    return np.array([0, seed], np.uint32)


def path(problem, key, steps=50):
    drawn = walk(problem, key, steps)
    return np.array([drawn.state, drawn.action, drawn.next_state])


def hub(states=70):
    """One state with many outcomes among many with two, which gives rows of unequal width."""
    transitions = 0.3 * np.eye(states)[np.zeros(states, int)] + 0.7 * np.eye(states, k=-1)
    transitions[0] = np.arange(states, 2 * states) / np.arange(states, 2 * states).sum()
    return Problem.from_chain(transitions, 0, discount=0.5, features=np.ones((states, 1)))


@pytest.mark.parametrize("problem", [GARNET, problems.collision(), hub()], ids=repr)
def test_transitions_follow_the_behaviour_policy(problem):
    chain, (state, action, next_state) = problem.chain, path(problem, raw(0), 100_000)
    np.testing.assert_array_equal(state[1:], next_state[:-1])
    expected = np.zeros((*chain.behavior.shape, problem.num_states))
    np.add.at(expected, (chain.state, chain.action, chain.next_state), chain.probability)
    counts = np.zeros_like(expected)
    np.add.at(counts, (state, action, next_state), 1)
    expected *= np.bincount(state)[:, None, None]
    possible = expected > 0
    assert not counts[~possible].any()
    test = stats.chisquare(counts[possible], expected[possible], ddof=problem.num_states - 1)
    assert test.pvalue > 1e-4


def test_both_table_layouts_are_exercised():
    assert hub().tables.bits is None
    assert GARNET.tables.bits == 3


def test_a_transition_carries_its_own_outcome_and_independent_noise():
    drawn = jax.tree.map(np.asarray, walk(GARNET, raw(0), 100_000))
    fields, taken = GARNET.fields, (drawn.state, drawn.action)
    close = {"rtol": 1e-6}
    np.testing.assert_allclose(drawn.target_prob, fields["target"][taken], **close)
    np.testing.assert_allclose(drawn.ratio, (fields["target"] / fields["behavior"])[taken], **close)
    np.testing.assert_allclose(drawn.features, GARNET.features[drawn.state], **close)
    np.testing.assert_allclose(drawn.next_features, GARNET.features[drawn.next_state], **close)
    noise = (drawn.reward - fields["rewards"][taken]) / 0.5
    assert stats.kstest(noise, "norm").pvalue > 1e-4
    assert stats.pearsonr(noise**2, drawn.next_state).pvalue > 1e-4


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (problems.five_state_chain(), np.array([16, 8, 4, 2, 1]) / 31),
        (problems.collision(), np.array([0.25] * 4 + [0] * 4)),
    ],
)
def test_runs_begin_in_start_or_else_the_stationary_distribution(problem, expected):
    keys = np.column_stack([np.zeros(20_000), np.arange(20_000)]).astype(np.uint32)
    first = jax.jit(jax.vmap(problem.reset))(keys).state
    chains.assert_frequencies(np.bincount(first, minlength=len(expected)), expected)


@pytest.mark.parametrize("seed", [0, 2**31, 2**32 - 1])
@pytest.mark.slow
def test_a_path_depends_on_no_jax_setting(seed):
    expected, rewards = path(GARNET, raw(seed)), walk(GARNET, raw(seed), 50).reward
    assert not np.array_equal(expected, path(GARNET, raw(seed ^ 1)))
    np.testing.assert_array_equal(path(GARNET, jax.random.PRNGKey(seed)), expected)
    np.testing.assert_array_equal(path(GARNET, jax.random.key(seed)), expected)
    with jax.default_prng_impl("rbg"), jax.threefry_partitionable(False):
        np.testing.assert_array_equal(path(GARNET, jax.random.key(seed)), expected)
    with jax.enable_x64():
        np.testing.assert_array_equal(path(GARNET, jax.random.key(seed)), expected)
        double = np.asarray(walk(GARNET, raw(seed), 50).reward)
    assert double.dtype == np.float64
    np.testing.assert_allclose(double, rewards, atol=1e-5)


def test_a_path_depends_on_the_behaviour_chain_alone():
    other = GARNET.replace(
        rewards=1, discount=[0.5] * 6, reward_std=0, target=None, features=np.eye(6)
    )
    np.testing.assert_array_equal(path(other, raw(3)), path(GARNET, raw(3)))


def member(problem, /, **index):
    """One setting of a swept problem, with the tables that the whole sweep shares."""
    leaves, structure = jax.tree.flatten(problem)
    return jax.tree.unflatten(structure, select(leaves, index))


def test_a_path_is_the_same_inside_any_sweep():
    dense = problems.garnet(6, 3, 6, features=2, seed=1).replace(start=np.eye(6)[2])
    joined = as_problem(Sweep([dense, GARNET.replace(discount=Sweep([0.1, 0.9]))]))
    policies = GARNET.replace(
        behavior=Sweep([np.full((6, 2), 0.5), GARNET.fields["behavior"]]),
        rewards=Sweep([GARNET.fields["rewards"], np.zeros((6, 2))]),
    )
    expected = walk(GARNET, raw(5), 50)
    for inside in (member(joined, problem=1, discount=1), member(policies, behavior=1, rewards=0)):
        jax.tree.map(np.testing.assert_array_equal, walk(inside, raw(5), 50), expected)


def test_a_path_is_the_same_beside_a_problem_with_another_table_layout():
    even = problems.garnet(70, 1, 2, features=1)
    beside = member(as_problem(Sweep([even, hub()])), problem=0)
    assert (even.tables.bits, beside.tables.bits) == (1, None)
    np.testing.assert_array_equal(path(beside, raw(1)), path(even, raw(1)))


def test_sample_gives_the_path_of_the_seeds_key_inside_a_sweep():
    both = Sweep([problems.garnet(6, 3, 6, features=2), GARNET])
    drawn = sample(both, seeds=[4, 2**32 - 1], steps=50).sel(problem=1, seed=2**32 - 1)
    np.testing.assert_array_equal(drawn.state, path(GARNET, raw(2**32 - 1))[0])


def test_an_action_that_neither_policy_takes_has_ratio_zero():
    chain = problems.collision().chain
    np.testing.assert_array_equal(chain.ratio[chain.probability == 0], np.zeros(16))


def test_sweeping_what_leaves_paths_alone_shares_the_alias_tables():
    tables = problems.rooms(Sweep(range(8)), discount=Sweep([0.5, 0.9])).tables
    assert isinstance(tables.outcome.alias_state, np.ndarray)
    assert set(tables.discount.dims) == {"subtask", "discount"}


@pytest.mark.parametrize(
    "high, low, stays", [(4, 99, True), (5, 6, True), (5, 7, False), (5, 8, False), (6, 0, False)]
)
def test_all_64_bits_decide_between_a_slot_and_its_alias(high, low, stays):
    picker = Picker(*(np.array([column], np.uint32) for column in (5, 7, 1, 20, 21)))
    slot, state = picker.pick(*np.array([0, 0, high, low], np.uint32))
    assert (int(slot), int(state)) == ((0, 20) if stays else (1, 21))


@pytest.mark.parametrize(
    "high, low, cut_high, cut_low, stays",
    [
        (0, 0, 2**31, 0, True),
        (0, 0, 2**31 - 1, 1, True),
        (2**31 - 1, 2**32 - 1, 0, 0, False),
        (2**32 - 1, 2**32 - 1, 2**31, 0, False),
        (2**31, 0, 2**32 - 1, 2**32 - 1, True),
    ],
)
def test_draws_and_cuts_at_the_ends_of_the_widest_slots(high, low, cut_high, cut_low, stays):
    picker = Picker(*(np.array([column], np.uint32) for column in (cut_high, cut_low, 1, 20, 21)))
    assert int(picker.pick(*np.array([0, 0, high, low], np.uint32))[1]) == (20 if stays else 21)


def test_independent_states_follow_the_stationary_distribution_whatever_came_before():
    problem = problems.random_walk(3, target_right=0.7).replace(sampling="iid")
    assert problem.replace(discount=0.5).sampling == "iid"
    assert problem.replace(sampling="markov").sampling == "markov"
    drawn, d = walk(problem, raw(0), 40_000), stationary_distribution(problem.chain)
    pairs = np.bincount(3 * np.asarray(drawn.next_state[:-1]) + drawn.state[1:], minlength=9)
    assert stats.chisquare(pairs, np.outer(d, d).ravel() * pairs.sum()).pvalue > 1e-3
    moved = np.asarray(drawn.next_state - drawn.state)[np.asarray(drawn.discount) > 0]
    assert set(moved) == {-1, 1}
