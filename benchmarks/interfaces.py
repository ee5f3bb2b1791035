"""Time each learner, record and way of calling tdjax, beside a baseline in the same run.

python benchmarks/interfaces.py [learners] [records] [areas] [inside] [short] [logs] [start] [peak]
"""

import functools
import subprocess
import sys
import tempfile
import time

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import HEADLINE, Case, best_times, draw, with_tdjax

import tdjax
from tdjax.engines.fused import cpu
from tdjax.engines.fused.code import Code, Value, constant


def final(work, learner, steps, **options):
    options = {"record": "weights", "at": [steps], "progress": False} | options
    return functools.partial(
        tdjax.simulate, work.problem, learner, seeds=work.case.seeds, steps=steps, **options
    )


def learners():
    """Millions of updates a second on `fused`, and as a multiple of `xla` (vmap over a loop)."""
    step, decay = 0.002, {"trace_decay": 0.5}
    names = "TD ETD TreeBackup VTrace GTD2 TDC TDRC ProximalGTD2 HTD TrueOnlineTD TrueOnlineETD"
    every = {name: getattr(tdjax, name)(step, **decay) for name in names.split()} | {
        "ABTD": tdjax.ABTD(step, 0.5),
        "ETD with β": tdjax.ETD(step, **decay, followon_decay=0.5),
        "TruncatedETD": tdjax.TruncatedETD(step, **decay, length=4),
        "ResidualGradient": tdjax.ResidualGradient(step),
        "TD with Adam": tdjax.TD(step, **decay, optimizer=optax.adam),
        "Constrained ETD": tdjax.Constrained(tdjax.ETD(step, **decay), 5.0),
        "ImplicitTD": tdjax.ImplicitTD(step, **decay),
        "NStepTD, n = 4": tdjax.NStepTD(step, length=4),
        "DifferentialTD": tdjax.DifferentialTD(step, **decay),
        "GEMETD": tdjax.GEMETD(step),
        "ClippedETD": tdjax.ClippedETD(step, **decay, clip=50),
        "PerturbedETD": tdjax.PerturbedETD(step, **decay, clip=50, perturbation=0.01),
        "Averaged TD": tdjax.Averaged(tdjax.TD(step, **decay)),
        "Batched TD(0)": tdjax.Batched(tdjax.TD(step), 8),
        "Thinned TD(0)": tdjax.Thinned(tdjax.TD(step), 8),
        "TargetNetwork TD": tdjax.TargetNetwork(tdjax.TD(step, **decay), 100),
        "LSTD": tdjax.LSTD(**decay),
        "ELSTD": tdjax.ELSTD(**decay),
        "LSPE": tdjax.LSPE(**decay),
    }
    works = [draw(Case(12, 5, 512, 40_000)), draw(Case(500, 40, 128, 20_000))]
    print(f"{'states × features':18}{'12 × 5':>18}{'500 × 40':>18}")
    for name, learner in every.items():
        cells = ""
        for work in works:
            if name == "DifferentialTD":
                work = work._replace(problem=work.problem.replace(discount=1))
            full = work.case.steps // (4 if "LS" in name or "Perturbed" in name else 1)
            steps = {"fused": full, "xla": full // 10}
            calls = {e: final(work, learner, n, engine=e) for e, n in steps.items()}
            times, _ = best_times(calls, repeats=2)
            fused, xla = (work.case.seeds * steps[e] / times[e] / 1e6 for e in steps)
            cells += f"{fused:10.1f} ({fused / xla:4.0f}x)"
        print(f"{name:18}{cells}", flush=True)


def records():
    """The time of 100,000 steps with each record, over that with the last weights alone."""
    at_steps = [name for name in tdjax.records.NAMED if name[0] != "C" and name[0] != "b"]
    reductions = ["mean_value_error", "mean_weights", "max_weight_norm"]
    cases = [Case(7, 8, 2048, 10**5), Case(60, 8, 1024, 10**5), Case(1000, 64, 256, 10**5)]
    columns = []
    for work in map(draw, cases):
        call = functools.partial(final, work, work.learner, work.case.steps)
        calls = {name: call(record=name, at=None) for name in at_steps}
        calls |= {name: call(record=name) for name in reductions}
        times, _ = best_times({"base": call(), **calls})
        columns.append({name: times[name] / times["base"] for name in calls})
    print(f"{'':26}" + "".join(f"{f'{c.states} × {c.features}':>11}" for c in cases))
    for name in columns[0]:
        print(f"{name:26}" + "".join(f"{column[name]:11.2f}" for column in columns), flush=True)


def areas():
    """Millions of updates a second of TD(0.5) over 8 step sizes, alone and with the mean error."""
    rng, garnet = np.random.default_rng(), tdjax.problems.garnet(states=1000)
    tiles = np.hstack([np.eye(32)[rng.integers(32, size=1000)] for _ in range(8)])
    problems = {
        "rooms, 104 × 36": tdjax.problems.rooms(),
        "dense, 1,000 × 256": garnet.replace(features=rng.normal(size=(1000, 256)) / 16),
        "tiles, 1,000 × 256": garnet.replace(features=tiles),
        "tabular, 1,000": garnet.replace(features=tdjax.features.tabular(1000)),
        "Mountain Car": tdjax.environments.mountain_car(),
    }
    learner = tdjax.TD(tdjax.Sweep(np.geomspace(1e-4, 1e-2, 8)), 0.5)
    for name, problem in problems.items():
        steps = 2000 if name == "Mountain Car" else 20_000
        options = {"seeds": 16, "steps": steps, "at": [steps], "progress": False}
        call = functools.partial(tdjax.simulate, problem, learner, **options)
        calls = {r: functools.partial(call, record=r) for r in ("weights", "mean_value_error")}
        rates = (128 * steps / seconds / 1e6 for seconds in best_times(calls)[0].values())
        print(f"{name:20}" + "".join(f"{rate:9.2f}" for rate in rates), flush=True)


def vmapped(work):
    """`jit(vmap(run))` over a case's seeds, step sizes and matrices, as a function of the steps."""
    keys = jax.vmap(jax.random.key)(np.arange(work.case.seeds))
    scales, matrices = jnp.asarray(work.scales), jnp.asarray(work.features)

    def one(steps, features, scale, key):
        learner = work.learner.replace(step_size=work.learner.step_size.replace(scale=scale))
        return tdjax.run(work.problem.replace(features=features), learner, key, steps).weights

    for argument in (3, 2, 1):
        one = jax.vmap(one, [0 if i == argument else None for i in range(4)])
    runs = jax.jit(one, static_argnums=0)
    return lambda steps: runs(steps, matrices, scales, keys).block_until_ready()


def inside():
    """`jit(vmap(run))`, `simulate` and plain JAX, in millions of updates a second."""
    cases = {
        "11 × 5": Case(11, 5, 3000, 30_000),
        "90 × 20": Case(90, 20, 2000, 15_000),
        "700 × 48": Case(700, 48, 1000, 10_000),
        "24 step sizes": Case(9, 7, 100, 100_000, scales=24),
        "40 matrices": Case(25, 10, 50, 30_000, matrices=40),
    }
    print(f"{'':24}{'run':>8}{'simulate':>10}{'plain':>8}{'run / simulate':>16}{'run / plain':>13}")
    for name, case in cases.items():
        work, steps = draw(case), {"run": case.steps, "simulate": case.steps, "plain": 500}
        for real in (np.float64, np.float32):
            with jax.enable_x64(real is np.float64):
                ways = vmapped(work), with_tdjax(work, real), baselines.with_jax(work, real)
                calls = {
                    n: functools.partial(f, steps[n]) for n, f in zip(steps, ways, strict=True)
                }
                times, _ = best_times(calls, repeats=2)
            ours, study, plain = (case.runs * steps[n] / times[n] / 1e6 for n in steps)
            print(
                f"{f'{name}, {real.__name__}':24}{ours:8.0f}{study:10.0f}{plain:8.1f}"
                f"{ours / study:16.0%}{ours / plain:13.1f}",
                flush=True,
            )


def short():
    """Microseconds for one call of `jit(vmap(run))` on little work, by engine."""
    problem, learner = tdjax.problems.collision(), tdjax.ETD(0.002, 0.5)
    for seeds, steps in ((1, 100), (1, 3000), (8, 100), (32, 100), (256, 100)):
        keys, calls = jax.vmap(jax.random.key)(np.arange(seeds)), {}
        for engine in ("auto", "fused", "xla"):
            one = functools.partial(tdjax.run, problem, learner, steps=steps, engine=engine)
            runs = jax.jit(jax.vmap(lambda key, one=one: one(key).weights))
            calls[engine] = lambda runs=runs, keys=keys: runs(keys).block_until_ready()
        times, _ = best_times(calls, repeats=50)
        print(f"{seeds:4} × {steps:5}" + "".join(f"  {e} {t * 1e6:6.0f}" for e, t in times.items()))


def logs():
    """`replay` and `sample` beside a Numba loop, in millions of steps a second."""
    for case in (Case(30, 8, 1, 10**7), Case(30, 8, 1000, 10**4), Case(1000, 64, 100, 10**4)):
        work = draw(case)
        sample = functools.partial(tdjax.sample, work.problem, seeds=case.seeds, steps=case.steps)
        log = sample()
        replay = functools.partial(
            tdjax.replay, work.problem, work.learner, record="weights", at=[case.steps]
        )
        # Each run's last few rows are dropped, so the runs differ in length.
        uneven = log.assign(
            reset=(log.step >= case.steps - 1 - log.seed % 9).transpose("seed", ...)
        )
        columns = [
            log[name].values for name in ("state", "next_state", "reward", "discount", "ratio")
        ]
        calls = {
            "sample": sample,
            "replay": functools.partial(replay, log),
            "with resets": functools.partial(replay, uneven),
            "Numba replay": functools.partial(baselines.numba_replay, work.features[0], *columns),
        }
        show(f"{case.states} × {case.features}, {case.seeds} seeds", calls, case.runs * case.steps)


def show(label, calls, updates):
    times, _ = best_times(calls)
    print(f"{label:24}" + "".join(f"  {n} {updates / t / 1e6:7.1f}" for n, t in times.items()))


_FIRST_CALL = """
import sys, time
from workloads import HEADLINE, draw, with_tdjax
run = with_tdjax(draw(HEADLINE[sys.argv[1]]))
times = [time.perf_counter(), *((run(1000), time.perf_counter())[1] for _ in range(2))]
print(f"{2 * times[1] - times[0] - times[2]:.2f}")
"""


def start():
    """Seconds from a cold start: the commands, and what a first call costs over a warm one."""
    for command in ("--help", "list", "analyze baird", "run baird"):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            arguments = [sys.executable, "-m", "tdjax", *command.split()]
            subprocess.run(arguments, cwd=folder, check=True, capture_output=True)
            print(f"tdjax {command:20}{time.perf_counter() - started:.2f}")
    for name in HEADLINE:
        extra = subprocess.check_output([sys.executable, "-c", _FIRST_CALL, name], cwd=sys.path[0])
        print(f"first call, {name:14}{extra.decode().strip()}")


def peak():
    """Each headline shape's arithmetic as a share of the processor's measured float64 peak."""
    code, target, rounds = Code(), cpu.host_target(), 10**8
    lanes, memory = target.register_bytes // 8, Value("%a", "ptr")
    sums = [
        code.variable(code.load(code.offset(memory, 64 * i), "double", lanes)) for i in range(12)
    ]
    with code.loop(rounds):
        for cell in sums:
            half = constant(0.5, "double", lanes)
            code.store(code.intrinsic("fma", code.load(cell, "double", lanes), half, half), cell)
    for i, cell in enumerate(sums):
        code.store(code.load(cell, "double", lanes), code.offset(memory, 64 * i))
    header = "void @kernel(ptr %a, ptr %b, ptr %c, ptr %d)"
    spin, data = cpu.compile_kernel(code.module(header), target), np.ones(96)
    times, _ = best_times({"spin": lambda: spin(data.ctypes.data, 0, 0, 0)})
    flops = 2 * 12 * lanes * rounds / times["spin"] * cpu.thread_count()
    print(f"peak {flops / 1e9:.0f} GFLOP/s on {cpu.thread_count()} cores")
    for name, case in HEADLINE.items():
        # The trace and γx' - x take 5 operations a feature, which a sweep of step sizes shares;
        # the error and the update take 4.
        operations = case.features * (4 + 5 / case.scales)
        times, _ = best_times({name: functools.partial(with_tdjax(draw(case)), case.steps)})
        achieved = operations * case.runs * case.steps / times[name]
        print(f"{name:12}{achieved / 1e9:6.0f} GFLOP/s{achieved / flops:6.0%}")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (learners, records, areas, inside, short, logs, start, peak)
    }
    for name in sys.argv[1:] or parts:
        print(f"\n{parts[name].__doc__}")
        parts[name]()
