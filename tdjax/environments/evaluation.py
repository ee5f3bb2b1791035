"""States with known values, on which a learner's error is measured."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tdjax._base import checks
from tdjax._base.sweep import grid_of
from tdjax.mdp.parsing import checked_features


@dataclass(frozen=True, eq=False)
class Evaluation:
    r"""Evaluation states and their true values, for an environment that has no finite model.

    `value_error` is then $\sqrt{\sum_s u_s (x_s^\top w - v_s)^2}$. Give it to
    `records.value_error(on=...)`, or make it your environment's attribute `evaluation`.

    Attributes:
        features: $x$, as [state, feature]; dense, or a SciPy sparse array.
        values: $v$, as [state].
        weighting: $u$, which is scaled to sum to 1. By default the states count equally.
        standard_error: That of each value, if they are estimates.
    """

    features: Any
    values: ArrayLike
    _: KW_ONLY
    weighting: ArrayLike = 1.0
    standard_error: ArrayLike = 0.0

    def __post_init__(self) -> None:
        checked = {"features": checked_features(self.features)}
        for name, low in (("values", -np.inf), ("weighting", 0), ("standard_error", 0)):
            checked[name] = checks.reals(getattr(self, name), name, ranks=(0, 1), low=low)
        if grid_of(list(checked.values())).dims:
            raise ValueError("An Evaluation takes no Sweep; give each environment its own.")
        shape = checked["features"].shape[:1]
        for name in ("values", "weighting", "standard_error"):
            if name == "values" or checked[name].ndim:
                checks.require_shape(checked[name], name, shape, "state")
            checked[name] = np.broadcast_to(checked[name], shape)
        if not checked["weighting"].any():
            raise ValueError("No evaluation state has a `weighting` above 0.")
        vars(self).update(checked)

    @property
    def shares(self) -> np.ndarray:
        """The weighting, scaled to sum to 1."""
        return self.weighting / np.asarray(self.weighting).sum()

    @property
    def noise(self) -> float:
        """The root mean square standard error: what `value_error` shows for exact weights."""
        return float(np.sqrt(self.shares @ np.square(self.standard_error)))
