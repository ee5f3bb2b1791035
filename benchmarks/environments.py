"""Time `simulate` on environments beside Numba and plain JAX, in millions of updates a second.

    python benchmarks/environments.py [tiles | learners | gymnax | tabular ...]

A row ends in WRONG if tdjax's weights are not distributed as Numba's are.
"""

import argparse
import functools
import math
import time

import gymnax
import jax
import jax.numpy as jnp
import numba
import numpy as np
from baselines import U, compiled, splitmix
from workloads import alike, best_times

import tdjax
from tdjax import environments, features

DISCOUNT = 0.95
LOW, HIGH = (-1.2, -0.07), (0.5, 0.07)


@numba.njit(inline="always")
def uniform(counter):
    counter, bits = splitmix(counter)
    return counter, (bits >> U(11)) * 2.0**-53


@numba.njit(inline="always")
def car_step(position, velocity, action):
    velocity += 0.001 * (action - 1) - 0.0025 * math.cos(3 * position)
    velocity = min(max(velocity, -0.07), 0.07)
    position = max(position + velocity, -1.2)
    return position, 0.0 if position == -1.2 and velocity < 0 else velocity


@numba.njit(inline="always")
def pump(counter, position, velocity):
    """One step of the target policy, and its discount. At the goal the next episode starts."""
    position, velocity = car_step(position, velocity, 0 if velocity < 0 else 2)
    if position < 0.5:
        return counter, position, velocity, DISCOUNT
    counter, draw = uniform(counter)
    return counter, 0.2 * draw - 0.6, 0.0, 0.0


def numba_coding(tiles, tilings):
    """The function that finds the active tiles, and the number of all of them."""
    cells, width = tiles * tilings, tiles + 1

    @numba.njit(inline="always")
    def activate(position, velocity, active):
        i = U(min((position + 1.2) / 1.7 * cells, cells - 1))
        j = U(min((velocity + 0.07) / 0.14 * cells, cells - 1))
        for k in range(tilings):
            row, column = (i + U(k)) // U(tilings), (j + U(3 * k % tilings)) // U(tilings)
            active[k] = (U(k * width) + row) * U(width) + column

    return activate, tilings * width**2


def numba_tiles(tiles, tilings, emphatic, decay):
    """TD or ETD on tile-coded Mountain Car, touching only the active weights where λ = 0."""
    activate, size = numba_coding(tiles, tilings)

    @compiled
    def kernel(seeds, steps, step_size):
        final = np.zeros((seeds, size))
        for seed in numba.prange(seeds):
            w, e = final[seed], np.zeros(final.shape[1] if decay else 0)
            here, there = np.zeros(tilings, np.uint32), np.zeros(tilings, np.uint32)
            counter, draw = uniform(splitmix(U(seed))[1])
            position, velocity, followon, carried = 0.2 * draw - 0.6, 0.0, 0.0, 0.0
            activate(position, velocity, here)
            for _ in range(steps):
                counter, position, velocity, discount = pump(counter, position, velocity)
                activate(position, velocity, there)
                error = -1.0
                for k in range(tilings):
                    error += discount * w[there[k]] - w[here[k]]
                followon = carried * followon + 1 if emphatic else 1.0
                emphasis, gain = decay + (1 - decay) * followon, step_size * error
                if decay:
                    for i in range(len(w)):
                        e[i] *= decay * carried
                        w[i] += gain * e[i]
                for k in range(tilings):
                    w[here[k]] += gain * emphasis
                    if decay:
                        e[here[k]] += emphasis
                    here[k] = there[k]
                carried = discount
        return final

    return kernel


def numba_n_step(tiles, tilings, length):
    """n-step TD likewise, with a ring of the last states' tiles and their returns so far."""
    activate, size = numba_coding(tiles, tilings)

    @compiled
    def kernel(seeds, steps, step_size):
        final = np.zeros((seeds, size))
        for seed in numba.prange(seeds):
            w, ring = final[seed], np.zeros((length, tilings), np.uint32)
            returns, discounts = np.zeros(length), np.zeros(length)
            there = np.zeros(tilings, np.uint32)
            counter, draw = uniform(splitmix(U(seed))[1])
            position, velocity = 0.2 * draw - 0.6, 0.0
            activate(position, velocity, there)
            for t in range(steps):
                new, old = t % length, (t + 1) % length
                for k in range(tilings):
                    ring[new, k] = there[k]
                returns[new], discounts[new] = 0.0, 1.0
                counter, position, velocity, discount = pump(counter, position, velocity)
                activate(position, velocity, there)
                for i in range(length):
                    returns[i] -= discounts[i]
                    discounts[i] *= discount
                error = returns[old]
                for k in range(tilings):
                    error += discounts[old] * w[there[k]] - w[ring[old, k]]
                for k in range(tilings if t + 1 >= length else 0):
                    w[ring[old, k]] += step_size * error
        return final

    return kernel


@numba.njit(inline="always")
def pole_start(counter, s):
    for i in range(4):
        counter, draw = uniform(counter)
        s[i] = 0.1 * draw - 0.05
    return counter


@numba.njit(inline="always")
def pole_step(s, action):
    cosine, sine = math.cos(s[2]), math.sin(s[2])
    push = (20.0 * action - 10 + 0.05 * s[3] ** 2 * sine) / 1.1
    turn = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine**2 / 1.1))
    s[0] += 0.02 * s[1]
    s[1] += 0.02 * (push - 0.05 * turn * cosine / 1.1)
    s[2] += 0.02 * s[3]
    s[3] += 0.02 * turn
    return 1.0, abs(s[0]) > 2.4 or abs(s[2]) > math.pi / 15


@numba.njit(inline="always")
def valley_start(counter, s):
    counter, draw = uniform(counter)
    s[0], s[1] = 0.2 * draw - 0.6, 0.0
    return counter


@numba.njit(inline="always")
def valley_step(s, action):
    s[0], s[1] = car_step(s[0], s[1], action)
    return -1.0, s[0] >= 0.5 and s[1] >= 0


GYMNAX = {  # Coordinates, actions, time limit, start and step.
    "CartPole-v1": (4, 2, 500, pole_start, pole_step),
    "MountainCar-v0": (2, 3, 200, valley_start, valley_step),
}


def quadratic(seen):
    """A constant, the coordinates and their squares."""
    return jnp.concatenate([jnp.ones(1, seen.dtype), seen, seen * seen])


def numba_gymnax(name, decay):
    """TD(λ) under the uniform policy, on `quadratic` features."""
    n, actions, limit, start, step = GYMNAX[name]
    size = 2 * n + 1

    @numba.njit(inline="always")
    def fill(s, x):
        for i in range(n):
            x[1 + i], x[1 + n + i] = s[i], s[i] * s[i]

    @compiled
    def kernel(seeds, steps, step_size):
        final = np.zeros((seeds, size))
        for seed in numba.prange(seeds):
            w, e, s, x, y = (
                np.zeros(size),
                np.zeros(size),
                np.zeros(n),
                np.ones(size),
                np.ones(size),
            )
            counter, age, carried = start(splitmix(U(seed))[1], s), 0, 0.0
            for _ in range(steps):
                fill(s, x)
                counter, draw = uniform(counter)
                error, ended = step(s, int(draw * actions))
                fill(s, y)
                discount = 0.0 if ended else DISCOUNT
                for i in range(size):
                    error += (discount * y[i] - x[i]) * w[i]
                for i in range(size):
                    e[i] = decay * carried * e[i] + x[i]
                    w[i] += step_size * error * e[i]
                age, carried = age + 1, discount
                if ended or age == limit:
                    counter, age, carried = start(counter, s), 0, 0.0
            final[seed] = w
        return final

    return kernel


def jax_gymnax(name, decay):
    """The same loop as `vmap` over `scan`, on gymnax's own `step`."""
    env, params = gymnax.make(name)

    def one(key, steps, step_size):
        def advance(carry, _):
            key, seen, state, w, e = carry
            key, acting, moving = jax.random.split(key, 3)
            action = jax.random.randint(acting, (), 0, env.num_actions)
            following, state, reward, ended, cut, info = env.step(moving, state, action, params)
            x, y = quadratic(seen), quadratic(info["final_observation"])
            e = e + x
            w = w + step_size * (reward + jnp.sum((DISCOUNT * ~ended * y - x) * w)) * e
            return (key, following, state, w, decay * DISCOUNT * ~(ended | cut) * e), None

        seen, state = env.reset(key, params)
        zeros = jnp.zeros_like(quadratic(seen))
        return jax.lax.scan(advance, (key, seen, state, zeros, zeros), length=steps)[0][3]

    many = jax.jit(jax.vmap(one, (0, None, None)), static_argnums=1)

    def run(seeds, steps, step_size):
        with jax.enable_x64():
            return np.asarray(many(jax.random.split(jax.random.key(0), seeds), steps, step_size))

    return run


def compare(label, environment, learner, seeds, steps, others):
    def ours():
        options = {"record": "weights", "at": [steps], "engine": "fused", "progress": False}
        return tdjax.simulate(environment, learner, seeds=seeds, steps=steps, **options).weights

    lengths = {"tdjax": steps, "numba": steps, "jax": steps // 20}
    size = float(learner.step_size)
    calls = {name: functools.partial(f, seeds, lengths[name], size) for name, f in others.items()}
    times, results = best_times({"tdjax": ours} | calls)
    rates = {name: seeds * lengths[name] / seconds / 1e6 for name, seconds in times.items()}
    rate = rates.pop("tdjax")
    text = "".join(f"  {name} {other:7.2f} ({rate / other:4.1f}x)" for name, other in rates.items())
    mine, theirs = results["tdjax"].values[:, -1], results["numba"]
    # Of thousands of tiles, some are too rarely visited to compare.
    common = np.abs(theirs).min(axis=0) > 0
    verdict = "" if alike(mine[None, :, common], theirs[None, :, common]) else "  WRONG"
    print(f"{label:44} tdjax {rate:7.2f}{text}{verdict}", flush=True)


def tiles():
    for kind, count, tilings, decay in [
        (tdjax.TD, 15, 16, 0.0),
        (tdjax.ETD, 15, 16, 0.0),
        (tdjax.TD, 63, 16, 0.0),
        (tdjax.TD, 9, 10, 0.0),
        (tdjax.TD, 15, 16, 0.9),
        (tdjax.ETD, 15, 16, 0.9),
    ]:
        coding = features.tile_coding(count, tilings, LOW, HIGH)
        car = environments.mountain_car(coding, discount=DISCOUNT)
        label = f"{kind.__name__}({decay:g}), {coding.size:,} tiles, {tilings} active"
        baseline = {"numba": numba_tiles(count, tilings, kind is tdjax.ETD, decay)}
        compare(label, car, kind(2e-4, decay), 64, 10_000 if decay else 300_000, baseline)
    car = environments.mountain_car(discount=DISCOUNT)
    for length in (4, 32):
        label, learner = (
            f"{length}-step TD, 4,096 tiles, 16 active",
            tdjax.NStepTD(2e-4, length=length),
        )
        compare(label, car, learner, 64, 100_000, {"numba": numba_n_step(15, 16, length)})


def sparse_learners():
    """Other learners with λ = 0 on the 4,096 tiles, beside the `xla` engine."""
    car, step = environments.mountain_car(discount=DISCOUNT), 2e-4
    for name, learner in {
        "TDC": tdjax.TDC(step),
        "ProximalGTD2": tdjax.ProximalGTD2(step),
        "ClippedETD": tdjax.ClippedETD(step, clip=50),
        "TD in batches of 16": tdjax.Batched(tdjax.TD(step), 16),
        "TD on every 8th step": tdjax.Thinned(tdjax.TD(step), 8),
        "TD with a target network": tdjax.TargetNetwork(tdjax.TD(step), 100),
        "Constrained ETD": tdjax.Constrained(tdjax.ETD(step), 1e3),
        "Averaged TD": tdjax.Averaged(tdjax.TD(step)),
        "TDRC": tdjax.TDRC(step),
    }.items():
        lengths = {"fused": 20_000, "xla": 1000}
        options = {"seeds": 64, "record": "weight_norm", "progress": False}
        call = functools.partial(tdjax.simulate, car, learner, **options)
        calls = {e: functools.partial(call, steps=n, at=[n], engine=e) for e, n in lengths.items()}
        fused, xla = (64e-6 * lengths[e] / t for e, t in best_times(calls)[0].items())
        print(f"{name:44} tdjax {fused:7.2f}  xla {xla:7.2f} ({fused / xla:4.1f}x)", flush=True)


def gymnax_environments():
    for name in GYMNAX:
        environment = environments.from_gymnax(name, features=quadratic, discount=DISCOUNT)
        others = {"numba": numba_gymnax(name, 0.5), "jax": jax_gymnax(name, 0.5)}
        compare(f"TD(0.5), gymnax's {name}", environment, tdjax.TD(1e-3, 0.5), 1024, 20_000, others)


def tabular():
    """Whole calls with the default records, from building the problem; then the steps."""
    for states in (500, 1000, 4000, 16_000, 100_000):
        times = []
        for _ in range(2):  # The first compiles.
            started = time.perf_counter()
            problem = tdjax.problems.random_walk(states)
            tdjax.simulate(problem, tdjax.TD(0.01), seeds=8, steps=100, progress=False)
            times.append(time.perf_counter() - started)
        long = functools.partial(
            tdjax.simulate, problem, tdjax.TD(0.01), seeds=64, steps=1e6, progress=False
        )
        rate = 64 / best_times({"long": long}, repeats=1)[0]["long"]
        print(f"{states:7,} tabular states: set-up {times[1]:5.2f} s, then {rate:6.1f}", flush=True)


if __name__ == "__main__":
    parts = {
        "tiles": tiles,
        "learners": sparse_learners,
        "gymnax": gymnax_environments,
        "tabular": tabular,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()
