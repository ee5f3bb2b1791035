"""Time `simulate` beside Numba and plain JAX, in millions of updates a second.

    python benchmarks/speed.py [headline | width | CASE ...] [--dtype float32]

"numba" is the faster of the loops in baselines.py. A row ends in WRONG if tdjax's results are not
distributed as Numba's are. For AVX2, set TDJAX_CPU=avx2 NUMBA_CPU_NAME=x86-64-v3
NUMBA_CPU_FEATURES=+avx2,+fma.
"""

import argparse
import functools

import baselines
import numpy as np
from workloads import HEADLINE, Case, alike, best_times, draw, with_tdjax

WIDTH = {
    "one seed": Case(30, 8, seeds=1, steps=100_000_000),
    "a million seeds": Case(30, 8, seeds=1_000_000, steps=100),
    "1 feature": Case(50, 1, 2048, 40_000),
    "3 features": Case(50, 3, 2048, 40_000),
    "100 features": Case(300, 100, 512, 30_000),
    "1,000 features": Case(1000, 1000, 64, 15_000),
    "2 states": Case(2, 5, 2048, 40_000),
    "10,000 states": Case(10_000, 12, 2048, 15_000),
    "100,000 states": Case(100_000, 12, 2048, 10_000),
    "dense rows": Case(200, 10, 2048, 20_000, successors=200),
    "per-state γ, λ, i": Case(40, 10, 2048, 20_000, per_state=True),
    "noisy rewards": Case(40, 10, 2048, 20_000, noise=1.0),
    "power-law steps": Case(40, 10, 2048, 20_000, exponent=0.7),
    "19 values of λ": Case(40, 10, 128, 20_000, decays=19),
    "5 step sizes": Case(60, 7, 256, 80_000, scales=5),
    "noisy, 16 step sizes": Case(40, 10, 128, 60_000, scales=16, noise=1.0),
    "24 features, 32 sizes": Case(100, 24, 64, 40_000, scales=32),
    "200 problems": Case(20, 6, 10, 20_000, problems=200),
    "ELSTD, 8 features": Case(40, 8, 512, 60_000, least_squares=True),
    "ELSTD, 64 features": Case(200, 64, 32, 100_000, least_squares=True),
}


def measure(name, case, real):
    work = draw(case)
    programs = {"tdjax": with_tdjax(work, real), "numba": baselines.with_numba(work, real)}
    steps = dict.fromkeys(["tdjax", "numba", "other"], case.steps) | {"jax": case.steps // 50}
    if case.scales > 1 or case.matrices > 1:
        programs["other"] = baselines.with_numba_sweep(work, real)
    else:
        programs["other"] = baselines.with_numba(work, real, unroll=False)
    if name in HEADLINE:
        programs["jax"] = baselines.with_jax(work, real)
    times, results = best_times(
        {n: functools.partial(run, steps[n]) for n, run in programs.items()}
    )
    rates = {n: case.runs * steps[n] / seconds / 1e6 for n, seconds in times.items()}
    rates["numba"] = max(rates["numba"], rates.pop("other"))
    ours = rates.pop("tdjax")
    others = "".join(f"  {n} {rate:8.2f} ({ours / rate:4.1f}x)" for n, rate in rates.items())
    verdict = "" if alike(results["tdjax"], results["numba"]) else "  WRONG"
    print(f"{name:22} tdjax {ours:8.2f}{others}{verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["headline", "width"])
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    options = parser.parse_args()
    for asked in options.cases:
        for name in {"headline": HEADLINE, "width": WIDTH}.get(asked, [asked]):
            measure(name, (HEADLINE | WIDTH)[name], getattr(np, options.dtype))
