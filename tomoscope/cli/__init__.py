"""The command line. Each command is the function of the same name in the module of the same name."""

import os
import sys
from importlib import import_module
from io import TextIOWrapper

import typer

from tomoscope import __version__
from tomoscope.core.errors import InputError, TomoscopeError

_COMMANDS = (
    "acquire", "reconstruct", "unmix", "gui", "info", "import_", "export", "report", "study", "edit",
    "calibrate", "qc", "doctor", "simulate", "train", "evaluate",
)  # fmt: skip


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tomoscope {__version__}")
        raise typer.Exit


def _handle_global_options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version."),
) -> None:
    """Acquire and reconstruct small-animal fluorescence (FMT) and photoacoustic (PAT) tomography."""


def build_application(arguments: list[str]) -> typer.Typer:
    """Build the Typer application. If `arguments[0]` is a command, only that one is imported and registered."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_handle_global_options)
    for name in [name for name in _COMMANDS if name.rstrip("_") in arguments[:1]] or _COMMANDS:
        app.command(name.rstrip("_"))(getattr(import_module(f"tomoscope.cli.{name}"), name))
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Idle threads of torch and OpenBLAS would otherwise busy-wait, and compete with acquisition for the CPU.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # spins only for the gap between a network's layers
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, TextIOWrapper):  # a character that the console cannot encode must not raise
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_application(arguments)(arguments, prog_name="tomoscope")
    except TomoscopeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:  # a path argument is inaccessible
        if error.filename is None:
            raise
        print(f"Error: {error.filename}: {error.strerror}.", file=sys.stderr)
        sys.exit(InputError.exit_status)
