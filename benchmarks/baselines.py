"""What a skilled user would write without tdjax: Numba loops, and `vmap` over `scan`.

Each `with_` function returns one from steps to results, laid out as `workloads.with_tdjax`'s.
"""

import jax
import jax.numpy as jnp
import numba
import numpy as np
from workloads import OFFSET

U = np.uint64
compiled = numba.njit(parallel=True, fastmath=True, error_model="numpy")


@numba.njit(inline="always")
def splitmix(counter):
    counter += U(0x9E3779B97F4A7C15)
    bits = (counter ^ (counter >> U(30))) * U(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> U(27))) * U(0x94D049BB133111EB)
    return counter, bits ^ (bits >> U(31))


@numba.njit(inline="always")
def draw_slot(counter, state, row_bits, cut, alias):
    counter, bits = splitmix(counter)
    slot = (state << U(row_bits)) + (bits >> U(64 - row_bits))
    other = U(alias[slot])
    return counter, slot if np.uint32(bits) < cut[slot] else other


def _tables(work, real):
    _, cut, alias, next_state, ratio, reward = work.tables
    return cut, alias, next_state, ratio.astype(real), reward.astype(real)


def with_numba(work, real=np.float64, unroll=True):
    """One run at a time on each core, compiled for this case's options.

    With `unroll`, the number of features is compiled in too, which is not always faster.
    """
    case, row_bits = work.case, work.tables.bits
    count, per_state, least_squares = case.features, case.per_state, case.least_squares
    noise, exponent, offset, one = real(case.noise), real(case.exponent), real(OFFSET), real(1)

    @compiled
    def kernel(steps, seeds, settings, tables, matrices, scales, decays, discounts, interests):
        final = np.zeros((len(settings) * seeds, count), real)
        side = count if least_squares else 0
        averages = np.zeros((len(final), side, side), real)
        for run in numba.prange(len(final)):
            d = count if unroll else matrices.shape[2]
            p, m, a, k = settings[run // seeds]
            cut, alias, successor = tables[0][p], tables[1][p], tables[2][p]
            ratios, rewards, x, scale = tables[3][p], tables[4][p], matrices[m], scales[a]
            w, e, change = np.zeros(d, real), np.zeros(d, real), np.zeros(d, real)
            matrix = np.zeros((d, d), real) if least_squares else np.zeros((0, 0), real)
            counter, s = splitmix(U(run % seeds))[1], U(0)
            followon, carried = real(0), real(0)
            discount, decay, interest = discounts[0], decays[k, 0], interests[0]
            for t in range(steps):
                counter, slot = draw_slot(counter, s, row_bits, cut, alias)
                n, ratio, reward = U(successor[slot]), ratios[slot], rewards[slot]
                if per_state:
                    discount, decay, interest = discounts[n], decays[k, s], interests[s]
                if noise:
                    reward += noise * real(np.random.standard_normal())
                followon = carried * followon + interest
                emphasis, kept = decay * interest + (one - decay) * followon, decay * carried
                if least_squares:
                    step = one / real(t + 1)
                    for i in range(d):
                        e[i] = kept * e[i] + emphasis * x[s, i]
                        change[i] = discount * x[n, i] - x[s, i]
                        w[i] += step * (ratio * reward * e[i] - w[i])
                    for i in range(d):
                        weight = ratio * e[i]
                        for j in range(d):
                            matrix[i, j] += step * (weight * change[j] - matrix[i, j])
                else:
                    for i in range(d):
                        e[i] = kept * e[i] + emphasis * x[s, i]
                        reward += (discount * x[n, i] - x[s, i]) * w[i]
                    clock = offset + real(t)
                    gain = scale / (clock if exponent == 1 else clock**exponent) * ratio * reward
                    for i in range(d):
                        w[i] += gain * e[i]
                s, carried = n, discount * ratio
            final[run], averages[run] = w, matrix
        return final, averages

    settings = np.array(list(np.ndindex(case.problems, case.matrices, case.scales, case.decays)))
    arrays = [
        a.astype(real)
        for a in (work.features, work.scales, work.decays, work.discount, work.interest)
    ]
    data = (case.seeds, settings, _tables(work, real), *arrays)

    def run(steps):
        final, averages = kernel(steps, *data)
        if least_squares:
            final = -np.matvec(np.linalg.pinv(averages), final)
        return final.reshape(case.settings, case.seeds, count)

    return run


def with_numba_sweep(work, real=np.float64):
    """For a sweep over step sizes or matrices: sample once a seed, and vectorise over the sweep."""
    case, row_bits = work.case, work.tables.bits
    d, lanes, copies = case.features, case.settings, case.matrices
    discount, decay = real(work.discount[0]), real(work.decays[0, 0])
    noise, offset, one = real(case.noise), real(OFFSET), real(1)

    @compiled
    def kernel(steps, seeds, x, scales, cut, alias, successor, ratios, rewards):
        final = np.zeros((seeds, d * lanes), real)
        for seed in numba.prange(seeds):
            w = np.zeros(d * lanes, real)
            e, change = np.zeros(d * copies, real), np.zeros(d * copies, real)
            counter, s = splitmix(U(seed))[1], U(0)
            followon, carried = real(0), real(0)
            for t in range(steps):
                counter, slot = draw_slot(counter, s, row_bits, cut, alias)
                n, ratio, reward = U(successor[slot]), ratios[slot], rewards[slot]
                if noise:
                    reward += noise * real(np.random.standard_normal())
                followon = carried * followon + one
                emphasis, kept = decay + (one - decay) * followon, decay * carried
                for i in range(d * copies):
                    e[i] = kept * e[i] + emphasis * x[s, i]
                    change[i] = discount * x[n, i] - x[s, i]
                step = ratio / (offset + real(t))
                for lane in range(lanes):
                    error = reward
                    for i in range(d):
                        error += change[i * copies + lane * (copies > 1)] * w[i * lanes + lane]
                    error *= step * scales[lane]
                    for i in range(d):
                        w[i * lanes + lane] += error * e[i * copies + lane * (copies > 1)]
                s, carried = n, discount * ratio
            final[seed] = w
        return final

    x = np.moveaxis(work.features, 0, -1).reshape(case.states, -1).astype(real)
    data = (
        case.seeds,
        x,
        np.resize(work.scales, lanes).astype(real),
        *(t[0] for t in _tables(work, real)),
    )
    return lambda steps: np.moveaxis(kernel(steps, *data).reshape(-1, d, lanes), -1, 0)


def with_jax(work, real=np.float64):
    """`vmap` over `scan`, for plain ETD and its sweeps over step sizes and matrices."""
    case, row_bits = work.case, work.tables.bits
    discount, decay = float(work.discount[0]), float(work.decays[0, 0])

    def one_run(tables, x, scale, key, steps):
        cut, alias, successor, ratios, rewards = tables

        def step(carry, t):
            w, e, followon, carried, s = carry
            bits = jax.random.bits(jax.random.fold_in(key, t), dtype=jnp.uint32)
            slot = (s << row_bits) + (bits >> (32 - row_bits))
            slot = jnp.where(bits << row_bits < cut[slot], slot, alias[slot])
            n, followon = successor[slot], carried * followon + 1
            e = decay * carried * e + (decay + (1 - decay) * followon) * x[s]
            error = rewards[slot] + jnp.sum((discount * x[n] - x[s]) * w)
            w += scale / (OFFSET + t.astype(real)) * ratios[slot] * error * e
            return (w, e, followon, discount * ratios[slot], n), None

        first = (*jnp.zeros((2, case.features), real), real(0), real(0), jnp.uint32(0))
        return jax.lax.scan(step, first, jnp.arange(steps, dtype=jnp.uint32))[0][0]

    runs = one_run
    for argument in (3, 2, 1):
        runs = jax.vmap(runs, [0 if i == argument else None for i in range(5)])
    runs = jax.jit(runs, static_argnums=4)
    tables = [table[0] for table in _tables(work, real)]
    data = tables, work.features.astype(real), work.scales.astype(real)
    keys = jax.random.split(jax.random.key(0), case.seeds)

    def run(steps):
        with jax.enable_x64(real is np.float64):
            return np.asarray(runs(*data, keys, steps)).reshape(case.settings, case.seeds, -1)

    return run


@compiled
def numba_replay(x, states, next_states, rewards, discounts, ratios):
    """ETD(0.5) over logged [seed, step] columns, which it does not check."""
    final = np.zeros((len(states), x.shape[1]))
    for seed in numba.prange(len(states)):
        w, e = np.zeros(x.shape[1]), np.zeros(x.shape[1])
        followon = carried = 0.0
        for t in range(states.shape[1]):
            s, n, error = U(states[seed, t]), U(next_states[seed, t]), rewards[seed, t]
            followon = carried * followon + 1
            for i in range(len(w)):
                e[i] = 0.5 * carried * e[i] + (0.5 + 0.5 * followon) * x[s, i]
                error += (discounts[seed, t] * x[n, i] - x[s, i]) * w[i]
            gain = ratios[seed, t] / (OFFSET + t) * error
            for i in range(len(w)):
                w[i] += gain * e[i]
            carried = discounts[seed, t] * ratios[seed, t]
        final[seed] = w
    return final
