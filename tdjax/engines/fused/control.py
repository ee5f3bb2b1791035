"""The primitives that hold jaxprs (calls, branches and loops), and those that change nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tdjax.engines.fused import elementwise, indexing
from tdjax.engines.fused.call import ANYTHING, Call, Rule
from tdjax.engines.fused.expressions import Tensor, Unsupported
from tdjax.engines.fused.loops import repeat

_MAX_SCAN = 64
_PLATFORMS = {"cpu", "cuda", "gpu"}
# JAX's own composite primitives whose printed form, and so whose digest, says all that they do.
_COMPOSITES = ("SearchSorted", "Einsum")


def _inline(call: Call) -> list[Tensor]:
    return call.lower(call.params.get("jaxpr") or call.params["call_jaxpr"], call.args)


def _expand(call: Call) -> list[Tensor]:
    composite = call.params["_prim"]
    kind = type(composite)
    if kind.__name__ not in _COMPOSITES or not kind.__module__.startswith("jax."):
        raise Unsupported(f"it uses the primitive `{kind.__name__}`")
    with jax.enable_x64():
        return call.lower(jax.make_jaxpr(composite.expand)(*composite.in_avals), call.args)


def _cond(call: Call) -> list[Tensor]:
    """A choice among the results of all the branches, since the lanes of a vector may disagree."""
    which, *args = call.args
    branches = [call.lower(branch, args) for branch in call.params["branches"]]
    select = elementwise.RULES["select_n"].apply
    cases = zip(call.outs, *branches, strict=True)
    results: list[Any] = [
        select(call._replace(args=[which, *case], outs=[out])) for out, *case in cases
    ]
    return results


def _platform_index(call: Call) -> Tensor:
    """The default branch, unless another is meant for a device that the kernel may run on."""
    platforms = call.params["platforms"]
    if None not in platforms or any(_PLATFORMS.intersection(names or ()) for names in platforms):
        raise Unsupported("it has a branch for each kind of device")
    return call.result(lambda _: call.graph.const(platforms.index(None), call.out.dtype))


def _scan(call: Call) -> list[Tensor]:
    graph, params = call.graph, call.params
    body = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
    arities = len(body.invars), len(body.outvars)
    refusal = Unsupported(f"it has a loop of {params['length']} steps that cannot be unrolled")
    if not params["length"] or arities != (len(call.args), len(call.outs)):
        raise refusal

    def whole(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        """How many arrays are not scanned. JAX's versions differ in how they state that."""
        return sum(a.shape == b.aval.shape for a, b in zip(outside, inside, strict=True))

    end = whole(call.args, body.invars)
    fixed = end - whole(call.outs, body.outvars)
    consts, carry, inputs = call.args[:fixed], call.args[fixed:end], call.args[end:]
    long = params["length"] > _MAX_SCAN
    # Unrolled, each element of a wide array would be an expression as deep as the loop is long.
    wide = any(graph.is_wide(tensor.shape) for tensor in carry)
    if graph.loops and not inputs and len(carry) == len(call.outs) and (long or wide):
        return _counted_loop(call, fixed)
    if long:
        raise refusal
    order, outputs = slice(None, None, -1 if params["reverse"] else 1), []
    for step in range(params["length"])[order]:
        rows = [indexing.row(graph, tensor, 0, step) for tensor in inputs]
        results = call.lower(params["jaxpr"], [*consts, *carry, *rows])
        carry = results[: len(carry)]
        outputs.append(results[len(carry) :])
    return [*carry, *(indexing.stack(graph, rows, 0) for rows in zip(*outputs[order], strict=True))]


def _counted_loop(call: Call, fixed: int) -> list[Tensor]:
    """A scan over nothing, whose first `fixed` operands are constants."""
    graph = call.graph

    def test(now: list[Tensor]) -> Tensor:
        return Tensor.of(graph.op("gt", now[0].at(()), 0))

    def body(now: list[Tensor]) -> list[Tensor]:
        left = Tensor.of(graph.op("sub", now[0].at(()), 1))
        return [left, *now[1 : 1 + fixed], *call.lower(call.params["jaxpr"], now[1:])]

    turns = Tensor.of(graph.const(call.params["length"], np.int64))
    return repeat(graph, [turns, *call.args], test, body)[1 + fixed :]


def _while(call: Call) -> list[Tensor]:
    if not call.graph.loops or call.params["cond_jaxpr"].out_avals[0].shape:
        raise Unsupported("it uses the primitive `while`")
    tested = call.params["cond_nconsts"]
    fixed = tested + call.params["body_nconsts"]

    def test(now: list[Tensor]) -> Tensor:
        return call.lower(call.params["cond_jaxpr"], [*now[:tested], *now[fixed:]])[0]

    def body(now: list[Tensor]) -> list[Tensor]:
        return [*now[:fixed], *call.lower(call.params["body_jaxpr"], now[tested:])]

    return repeat(call.graph, call.args, test, body)[fixed:]


def _unchanged(call: Call) -> list[Tensor]:
    return call.args


_JIT = (
    "jaxpr name inline keep_unused donated_invars compiler_options_kvs "
    "in_shardings out_shardings in_layouts out_layouts ctx_mesh"
)
_CALLS = {
    "jit": _JIT,
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "call_jaxpr fwd_jaxpr_thunk bwd out_trees num_consts symbolic_zeros",
    "remat2": "jaxpr prevent_cse differentiated policy",
}
_IDENTITIES = {
    "copy": "",
    "stop_gradient": "",
    "optimization_barrier": "",
    "random_clone": "",
    "pvary": "axes",
    "reshard": "dst_sharding concrete_mesh",
    "sharding_constraint": "layout context_mesh unconstrained_dims",
    "name": "name",
    "device_put": "devices srcs copy_semantics",
}

RULES: dict[str, Rule] = {
    **{name: Rule(_inline, params, ANYTHING) for name, params in _CALLS.items()},
    **{name: Rule(_unchanged, params, ANYTHING) for name, params in _IDENTITIES.items()},
    "call_hi_primitive": Rule(_expand, "_prim"),
    "cond": Rule(_cond, "branches branches_platforms", ANYTHING),
    "platform_index": Rule(_platform_index, "platforms"),
    "while": Rule(_while, "cond_jaxpr cond_nconsts body_jaxpr body_nconsts", ANYTHING),
    "scan": Rule(_scan, "jaxpr length reverse unroll num_consts num_carry ft_in ft_out", ANYTHING),
}
