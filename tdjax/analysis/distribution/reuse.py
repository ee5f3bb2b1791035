"""Keeps results that do not depend on the step size, since a sweep over it asks for them again."""

import hashlib
import pickle
from collections.abc import Callable
from typing import Any

from tdjax.analysis.distribution.cadence import cadence_of
from tdjax.analysis.system.systems import System
from tdjax.markov import structure
from tdjax.markov.chain import Chain

_KEPT = 32


@structure.once_per_chain
def _kept_for(chain: Chain) -> dict[bytes, Any]:
    return {}


def reused[Result](
    system: System, inputs: tuple[object, ...], compute: Callable[[], Result]
) -> Result:
    """Call `compute`, unless it was lately called for the same system and `inputs`.

    Systems are the same if their chain, features, traces and cadence are. `inputs` must name the
    result, and hold all else that it depends on.
    """
    traces, kept = system.traces, _kept_for(system.chain)
    settings = traces.followon_gain, traces.trace_gain, traces.trace_decay, traces.interest
    described = (
        type(system).__name__,
        system.features,
        system.rank,
        settings,
        cadence_of(system)[:2],
    )
    key = hashlib.sha256(pickle.dumps((described, inputs))).digest()
    if key not in kept:
        if len(kept) >= _KEPT:
            del kept[next(iter(kept))]
        kept[key] = compute()
    return kept[key]
