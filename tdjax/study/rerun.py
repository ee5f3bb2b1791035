"""From results back to their study: its problem and learners, running it again, joining parts."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tdjax import records
from tdjax._base.protocols import Environment, Learner, is_learner_dict
from tdjax.study import chosen_settings
from tdjax.study.plan import arguments
from tdjax.study.simulate import simulate
from tdjax.study.storage import netcdf, provenance
from tdjax.study.storage.description import (
    describe_learner,
    describe_problem,
    describe_record,
    difference,
    same,
)
from tdjax.study.storage.serialize import Description, decode, decode_problem, users_own

if TYPE_CHECKING:
    import xarray as xr

type Result = xr.Dataset | netcdf.FilePath
type Learners = Learner | Mapping[Any, Learner]


def restore(
    result: Result, *, learner: Learners | None = None, problem: Environment | None = None
) -> tuple[Environment, Learners]:
    """The problem and the learner, or dict of learners, that a result came from.

    A file cannot hold code, so whatever contains code of your own must be passed again. It is
    checked against the fingerprint that the result keeps.

    Args:
        result: What `simulate`, `replay` or `load` returned, unaltered; or the path of a file.
        learner: The learner, or a dict with at least the learners that hold code of your own.
        problem: The environment, if it holds code of your own.
    """
    return _restore(_description(result), learner, problem)


def rerun(
    result: Result,
    settings: Mapping[Any, Any] | None = None,
    *,
    learner: Learners | None = None,
    problem: Environment | None = None,
    record: records.Records | None = None,
    **changes: Any,
) -> "xr.Dataset":
    """Run the study of a result again: all of it, or only chosen settings on fresh seeds.

    Args:
        result: What `simulate` or `load` returned, unaltered; or the path of a file.
        settings: What `statistics.best_setting` returned, or a dict from the names of sweeps to
            labels. Only those settings are run. `seeds` then defaults to as many as the study
            had, and a count of seeds means ones that it did not use.
        learner: As for `restore`.
        problem: As for `restore`.
        record: Likewise, the records that are functions of your own.
        **changes: Other arguments of `simulate`, such as `seeds` or `engine`. With new `steps`,
            the recorded steps are the default ones unless `at` is given too.

    Returns:
        What `simulate` does. The chosen settings are coordinates in place of dimensions.
    """
    study = _description(result)
    if study["replayed"]:
        raise ValueError(
            "`result` came from `replay`, and does not hold the trajectory. Pass that to `replay` "
            "with the problem and learner that `restore` gives."
        )
    environment, learners = _restore(study, learner, problem)
    first = learners if study["names"] is None else learners[study["names"][0]]
    wanted = _rebuilt(
        {part["name"]: {k: v for k, v in part.items() if k != "name"} for part in study["records"]},
        {} if record is None else records.resolve(record),
        "record",
        lambda given: describe_record(environment, first, given),
    )
    seeds = range(*study["seeds"]) if isinstance(study["seeds"], list) else study["seeds"]
    options = {name: study[name] for name in ("dtype", "engine", "bound", "steps")}
    options |= {"seeds": seeds, "record": wanted, "at": None if "steps" in changes else study["at"]}
    options |= {"summary": False if study["quantiles"] is None else study["quantiles"]} | changes
    if settings is None:
        return simulate(environment, learners, **options)
    options["seeds"] = chosen_settings.fresh_seeds(seeds, changes.get("seeds", len(seeds)))
    return chosen_settings.simulate_at(settings, environment, learners, options)


def combine(results: Iterable[Result]) -> "xr.Dataset":
    """Join the results, or files, of one study on different seeds, in the order of the seeds.

    Unlike `xarray.concat`, it checks that they are one study, and its result can be rerun.
    """
    import xarray as xr

    if isinstance(results, str | xr.Dataset) or not np.iterable(results):
        raise ValueError("`results` must be a list of results or of their paths.")
    parts = [part if isinstance(part, xr.Dataset) else netcdf.load(part) for part in results]
    if not parts:
        raise ValueError("`results` is empty.")
    studies = list(map(_description, parts))
    for index, study in enumerate(studies):
        if study["quantiles"] is not None:
            raise ValueError(f"`results[{index}]` is a summary, which has no seeds to join.")
        steps = (f"`{key}`" for key in ("at", "steps") if not same(studies[0][key], study[key]))
        if differing := difference(studies[0], study) or next(steps, None):
            raise ValueError(f"`results[{index}]` differs from the first in {differing}.")
    seeds = np.sort(arguments.checked_seeds(np.concatenate([p["seed"].values for p in parts])))
    parts.sort(key=lambda part: part["seed"].values[0])
    # Labels that were computed on different machines may differ by rounding.
    joined = xr.concat(
        parts, "seed", data_vars="all", coords="minimal", compat="override", join="override"
    )
    if not np.array_equal(joined["seed"].values, seeds):
        joined = joined.sortby("seed")
    for key in joined.attrs:
        if len(texts := dict.fromkeys(str(part.attrs.get(key)) for part in parts)) > 1:
            joined.attrs[key] = " | ".join(texts)
    replayed = any(study["replayed"] for study in studies)
    origin = provenance.Origin(studies[0] | {"seeds": seeds, "replayed": replayed})
    return provenance.attach(joined, origin)


def _description(result: Result) -> Description:
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        with netcdf.checked(arguments.file_path(result, "result")) as opened:
            return _description(opened)
    claim = provenance.verified(result)
    if claim is None:
        raise ValueError(
            "The result does not hold its study. It was sliced, altered or joined with "
            "`xarray.concat` (`tdjax.combine` keeps the study), or did not come from `simulate`, "
            "or its file was not written by `tdjax.save` and read by `tdjax.load`."
        )
    return claim.origin.description()


def _restore(study: Description, learner: Any, problem: Any) -> tuple[Environment, Any]:
    given = {} if problem is None else {None: problem}
    problem = _rebuilt({None: study["problem"]}, given, "problem", describe_problem)[None]
    names = study["names"]
    if learner is None:
        given = {}
    elif is_learner_dict(learner) != (names is not None):
        expected = "one learner" if names is None else f"a dict with names among {names}"
        raise ValueError(f"`learner` must be {expected}, as it was in the study.")
    elif names is None:
        given = {None: learner}
    else:
        given = {name if name in names else str(name): one for name, one in learner.items()}
    stored = dict(zip(names or [None], study["learners"], strict=True))
    learners = _rebuilt(stored, given, "learner", lambda one: describe_learner(problem, one))
    return problem, learners[None] if names is None else learners


def _rebuilt(
    stored: dict[Any, Description],
    given: dict[Any, Any],
    argument: str,
    describe: Callable[[Any], Description],
) -> dict[Any, Any]:
    """Each stored part of a study: the given one if it matches, and otherwise decoded."""
    for name in given.keys() - stored.keys():
        raise ValueError(f"`{argument}` has {name!r}, but the study had {list(stored)}.")
    rebuilt = dict.fromkeys(stored) | given
    for name, part in stored.items():
        which = f"The {argument}" + ("" if name is None else f" {name!r}")
        if name in given:
            if not same(part, describe(given[name])):
                raise ValueError(f"{which} is not the one that the result came from.")
        elif own := list(users_own(part.get("settings"))):
            raise ValueError(
                f"{which} holds code of your own ({', '.join(own)}), of which a result keeps only "
                f"a fingerprint. Pass it again as `{argument}`."
            )
        else:
            with netcdf.reading(which):
                rebuilt[name] = (
                    decode(part["settings"]) if "settings" in part else decode_problem(part)
                )
    return rebuilt
