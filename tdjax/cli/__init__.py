"""The command line. This file imports nothing heavy, so that `--help` answers at once."""

import argparse
import atexit
import difflib
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import tdjax

_STUDY = "a study file, or the name of an example or a problem (see `tdjax list`)"
_LISTS = ("examples", "problems", "learners", "records")


def _count(text: str) -> int:
    """A whole number, which may be written as 1e6, 1_000 or 1,000."""
    try:
        grouped = all(len(group) == 3 for group in text.split(",")[1:])
        number = float(text.replace(",", "") if grouped else text)
    except ValueError:
        number = -1.0
    if not (number >= 0 and number.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 1000 or 1e6")
    return int(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tdjax", description=tdjax.__doc__, epilog="To begin: tdjax run baird"
    )
    parser.add_argument("--version", action="version", version=f"tdjax {tdjax.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "simulate a study, save it, and print it beside the theory")
    run.add_argument("study", help=_STUDY)
    run.add_argument("--seeds", type=_count, metavar="N", help="the number of seeds")
    run.add_argument("--steps", type=_count, metavar="N", help="the number of updates")
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="the netCDF result")
    run.add_argument("--quiet", action="store_true", help="show no progress bar")

    analyze = command("analyze", "print a study's theory, and which theorems apply")
    analyze.add_argument("study", help=_STUDY + ", or a result")

    report = command("report", "write a result as one self-contained HTML page")
    report.add_argument("result", type=Path, help="a netCDF file from `tdjax run` or `tdjax.save`")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="the page")

    for one in (run, report):
        one.add_argument("--csv", type=Path, metavar="FILE", help="also export the summary table")
        one.add_argument(
            "--overwrite",
            action="store_true",
            help="replace the files that you name, if they differ",
        )

    listing = command("list", "show the example studies, problems, learners and records")
    listing.add_argument("kind", nargs="?", choices=_LISTS, help="only one of them")

    example = command("example", "copy an example study into a folder, to edit")
    example.add_argument("name", help="an example or a problem")
    example.add_argument("folder", nargs="?", type=Path, default=Path(), help="by default, here")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    if whole_process := argv is None:
        # Importing JAX, pandas and matplotlib makes a million lasting objects, and the collector
        # would spend a quarter of a short command walking over them, then again at exit.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
    argv, parser = list(sys.argv[1:] if argv is None else argv), _parser()
    names = ("run", "analyze", "report", "list", "example")
    if argv and argv[0] not in names:
        for close in difflib.get_close_matches(argv[0], names, n=1, cutoff=0.7):
            parser.error(f"unknown command {argv[0]!r}. Did you mean {close!r}?")
    arguments = vars(parser.parse_args(argv))
    if (name := arguments.pop("command")) is None:
        parser.print_help()
        return 0
    if hasattr(sys.stdout, "reconfigure"):
        # A label that the terminal cannot show must not lose the table.
        sys.stdout.reconfigure(errors="backslashreplace")  # pyright: ignore
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            from tdjax.cli import commands

            if whole_process:
                gc.freeze()
            commands.BY_NAME[name](**arguments)
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print(
            "Stopped." + " The same command goes on from here." * (name == "run"), file=sys.stderr
        )
        return 130
    except (ValueError, OSError, MemoryError) as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}." if named else str(error)  # pyright: ignore
        print(f"error: {message or 'Out of memory.'}", file=sys.stderr)
        return 1
    return 0
