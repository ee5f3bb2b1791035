"""What each command does, once its arguments are parsed."""

import inspect
import re
import textwrap
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tdjax
from tdjax import records
from tdjax._base.protocols import is_learner_dict
from tdjax._base.sweep import grid_of
from tdjax.cli import running
from tdjax.cli.outputs import Output, require_apart
from tdjax.cli.report import best, entries, results_table, tables
from tdjax.cli.report.tables import plain
from tdjax.cli.study_file import studies, values
from tdjax.cli.study_file.learners import LEARNERS, RECORDS
from tdjax.cli.study_file.problem import NAMED
from tdjax.mdp.problem import Problem
from tdjax.study.storage import netcdf

if TYPE_CHECKING:
    import xarray as xr

_WIDTH = 100
# A larger result stays on the disk, and is read a part at a time.
_MOST_LOADED = 2**28


def run(
    study: str,
    output: Path | None,
    csv: Path | None,
    overwrite: bool,
    quiet: bool,
    seeds: int | None,
    steps: int | None,
) -> None:
    """Simulate a study, or find its result, and print it beside the theory."""
    plan = studies.read(study, output=output, seeds=seeds, steps=steps)
    require_apart(csv, [plan.output, *plan.inputs])
    require_apart(plan.output, plan.inputs)
    with values.inside(study):
        runs, path, notes = running.result_of(plan, overwrite, progress=not quiet)
    with runs:
        parts = entries.of_study(runs, plan.problem, plan.learners, plan.options["record"])
        rows = results_table.all_rows(parts, intervals=csv is not None)
        print(plain(plan.about.get("title", study)) + ": " + results_table.extent(runs), end="\n\n")
        print(tables.as_text(results_table.groups(rows, brief=True)), end="\n\n")
        print(textwrap.fill(results_table.key(parts), _WIDTH))
        if tuned := best.tune(runs, parts):
            print("", tables.as_text(best.groups(tuned, parts, brief=True)), sep="\n", end="\n\n")
            print(textwrap.fill(plain(best.key(tuned)), _WIDTH))
        for line in plan.about.get("description", "").strip().splitlines():
            print(plain(line))
        print("", *notes, f"For figures: tdjax report {_quoted(path)}", sep="\n")
        require_apart(csv, [path])
        _export(rows, runs, csv, overwrite)


def analyze(study: str) -> None:
    """Print the theory and the assumptions of a study or of a result."""
    measured = None
    if Path(study).suffix.lower() == ".nc":
        title, (problem, learners) = study, tdjax.restore(study)
    else:
        plan = studies.read(study)
        title, problem, learners = plan.about.get("title", study), plan.problem, plan.learners
        measured = plan.options["record"]
    if not isinstance(problem, Problem):
        raise ValueError(f"{study}: The theory needs a finite model, and this problem has none.")
    named: Any = learners if is_learner_dict(learners) else {type(learners).__name__: learners}
    print(f"{plain(title)}: {plain(problem)}", end="\n\n")
    parts = entries.of_study(None, problem, named, measured)
    for entry in parts:
        try:
            _ = entry.theory
        except ValueError as error:
            # The assumptions say more about a problem that has no theory.
            print(f"No theory for {plain(entry.label)}: {error}")
            entry.has_theory = False
    if known := [entry for entry in parts if entry.has_theory]:
        rows = results_table.all_rows(known)
        print(tables.as_text(results_table.groups(rows, brief=False)), end="\n\n")
        print(textwrap.fill(results_table.key(known), _WIDTH))
    for entry in known:
        _print_vectors(entry)
    for label, learner in named.items():
        print(f"\nLearner {plain(label)}\n{tdjax.analysis.assumptions(problem, learner)}")


def _print_vectors(entry: entries.Entry) -> None:
    """The vectors of a learner without sweeps, and why any theory is missing."""
    lines = [f"note: {note}" for note in dict.fromkeys(entry.theory.note.values.flat) if note]
    if not grid_of(entry.problem, entry.learner).dims:
        for name in ("eigenvalues", "fixed_point", "limit"):
            known = entry.theory[name].values
            known = known[known == known] if name == "eigenvalues" else known
            cells = [f"{z:.3g}" if z.imag else tables.shown(z.real) for z in known[:12].tolist()]
            lines.append(
                f"{name.replace('_', ' ')}: {' '.join(cells + ['...'] * (len(known) > 12))}"
            )
    if lines:
        print(f"\n{plain(entry.label)}")
    for line in lines:
        print(textwrap.fill(line, _WIDTH, initial_indent="  ", subsequent_indent="    "))


def report(result: Path, output: Path | None, csv: Path | None, overwrite: bool) -> None:
    """Write a result's page."""
    from tdjax.cli.report import page

    require_apart(output, [result, csv])
    require_apart(csv, [result])
    with netcdf.checked(result, _MOST_LOADED) as runs:
        if not ({"diverged_at", "diverged_fraction"} & set(runs) and runs.sizes.get("step")):
            raise ValueError(f"{result} is not a result of `tdjax run`, `simulate` or `replay`.")
        for path in (output, csv):
            require_apart(path, running.inputs_of(runs, result))
        parts = entries.of_result(runs := _with_seeds(runs))
        rows = results_table.all_rows(parts, intervals=True)
        html = page.render(runs, parts, rows, result.stem).encode()
        path = Output(output or result.with_suffix(".html"), bool(output), overwrite).write(html)
        print(f"Wrote {path}.")
        require_apart(csv, [path])
        _export(rows, runs, csv, overwrite)


def _with_seeds(runs: "xr.Dataset") -> "xr.Dataset":
    return runs.expand_dims("seed") if "diverged_at" in runs and "seed" not in runs.dims else runs


def _export(
    rows: list[results_table.Row], runs: "xr.Dataset", csv: Path | None, overwrite: bool
) -> None:
    if csv is not None:
        text = tables.as_csv(results_table.exported(rows, int(runs.step[-1])))
        # Without the mark, Excel misreads names that are not ASCII.
        content = text.encode("ascii" if text.isascii() else "utf-8-sig")
        print(f"Wrote {Output(csv, True, overwrite).write(content)}.")


def _quoted(path: Path) -> str:
    return str(path) if all(c.isalnum() or c in "/\\._-:" for c in str(path)) else f'"{path}"'


def listing(kind: str | None) -> None:
    """Show what can be named in a command or a study file."""
    sections = {
        "examples": {
            name: tomllib.loads(studies.shipped(name))["title"] for name in studies.examples()
        },
        "problems": {name: _explained(build) for name, build in NAMED.items()},
        "learners": {name: _explained(build) for name, build in LEARNERS.items()},
        "records": records.NAMED
        | {
            "mean_<record>": "its mean over the steps so far",
            "max_<record>": "its largest value so far",
        }
        | {f'kind = "{name}"': _keys(build) for name, build in RECORDS.items()},
    }
    for heading, items in sections.items():
        if kind in (None, heading):
            print(heading.capitalize())
            for name, text in items.items():
                for number, line in enumerate(text.splitlines()):
                    first = f"  {'' if number else name:<26}"
                    print(
                        textwrap.fill(
                            line, _WIDTH, initial_indent=first, subsequent_indent=" " * 28
                        )
                    )
            print()


def _explained(build: Callable[..., Any]) -> str:
    """A docstring up to its source, and the keys that it takes."""
    words = " ".join((inspect.getdoc(build) or "").split("\n\n")[0].split())
    words = re.split(r"(?<=\))[.:] ", words)[0].removesuffix(".")
    words = words.replace("$", "").replace("\\lambda", "λ").replace("\\zeta", "ζ")
    return f"{words}\n{_keys(build)}"


def _keys(build: Callable[..., Any]) -> str:
    # Not every learner that has these fields accepts them.
    rare = ("initial_followon", "initial_trace", "optimizer", "on")
    keys = ", ".join(key for key in values.parameters(build)[0] if key not in rare)
    return keys and f"keys: {keys}"


def example(name: str, folder: Path) -> None:
    """Copy an example, with the files that it reads."""
    contents = {folder / f"{name}.toml": studies.shipped(name).encode()}
    for source in sorted((studies.EXAMPLES / name).glob("*")):
        contents[folder / name / source.name] = source.read_bytes()
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise ValueError(f"{path} exists, and differs. Move it, or give another folder.")
    for path, content in contents.items():
        print(f"Wrote {Output(path, named=True).write(content)}.")


BY_NAME = {"run": run, "analyze": analyze, "report": report, "list": listing, "example": example}
