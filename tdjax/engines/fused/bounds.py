"""The range of values that an integer expression can take.

Indices are clamped and tested wherever they are used. Where their range shows that they fit, as
with those of tile coding, all of that folds away.
"""

import functools
from collections.abc import Sequence

import numpy as np

Bounds = tuple[int, int]
"""The least and the greatest value, or wider."""


@functools.cache
def of_dtype(dtype: np.dtype) -> Bounds:
    """All that a boolean or integer dtype holds."""
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def of_operation(name: str, dtype: np.dtype, operands: Sequence[Bounds | None]) -> Bounds:
    """The bounds of a result, from those of its operands, which are None for reals."""
    least, most = everything = of_dtype(dtype)
    known = [bounds for bounds in operands if bounds is not None]
    exact = _unwrapped(name, *known) if known and len(known) == len(operands) else None
    return exact if exact and least <= exact[0] and exact[1] <= most else everything


def _unwrapped(name: str, *operands: Bounds) -> Bounds | None:
    """The bounds that the result would have if its dtype were wide enough."""
    if len(operands) == 1:
        return operands[0] if name == "convert" else None
    (a, b), (c, d) = operands[-2:]
    match name:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            return min(products := (a * c, a * d, b * c, b * d)), max(products)
        case "max":
            return max(a, c), max(b, d)
        case "min":
            return min(a, c), min(b, d)
        case "select":
            return min(a, c), max(b, d)
        case "div" if a >= 0 and c > 0:
            return a // d, b // c
        case "rem" if a >= 0 and c > 0:
            return 0, min(b, d - 1)
        case "and" if a >= 0 and c >= 0:
            return 0, min(b, d)
        case "or" | "xor" if a >= 0 and c >= 0:
            return 0, min(b + d, (1 << max(b, d).bit_length()) - 1)
        case "shift_left" if a >= 0 and 0 <= c <= d <= 64:
            return a << c, b << d
        case "shift_right_logical" if a >= 0 and 0 <= c <= d <= 64:
            return a >> d, b >> c
        case "lt":
            return int(b < c), int(a < d)
        case "le":
            return int(b <= c), int(a <= d)
        case "gt" | "ge":
            return _unwrapped({"gt": "lt", "ge": "le"}[name], (c, d), (a, b))
        case "eq" | "ne" if b < c or d < a:
            return int(name == "ne"), int(name == "ne")
    return None
