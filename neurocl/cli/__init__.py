"""The command line. Each command is the function `command` of the module with its name."""

import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from neurocl.errors import NeuroclError
from neurocl.system.messages import show_messages
from neurocl.version import __version__

COMMANDS = (
    "demo",
    "prepare",
    "train",
    "export",
    "embed",
    "evaluate",
    "predict",
    "explain",
    "study",
    "compare",
    "submit",
    "status",
    "verify",
    "doctor",
    "configs",
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"neurocl {__version__}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Self-supervised pretraining, fine-tuning and segmentation of 3D medical images."""


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in COMMANDS:
        module = import_module(f"neurocl.cli.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Batch jobs often run in an ASCII locale, and IDs or paths need not be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    show_messages()
    try:
        build_app()(arguments, prog_name="neurocl")
    except (NeuroclError, OSError) as error:
        if os.environ.get("NEUROCL_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
