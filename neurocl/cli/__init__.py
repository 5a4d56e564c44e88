"""The command line. Each command is the function `command` of the module with its name."""

import io
import logging
import os
import sys
from importlib import import_module

import typer

from neurocl.errors import NeuroclError

COMMANDS = (
    "demo",
    "prepare",
    "train",
    "export",
    "embed",
    "evaluate",
    "predict",
    "submit",
    "status",
    "doctor",
    "configs",
)


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Contrastive pretraining, fine-tuning and segmentation of 3D medical images.")(lambda: None)
    for name in COMMANDS:
        module = import_module(f"neurocl.cli.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(module.command)
    return app


class _Messages(logging.Handler):
    """Looks the streams up at each message, because a progress bar swaps them while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Batch jobs often run in an ASCII locale, and IDs or paths need not be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("neurocl")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        build_app()(arguments, prog_name="neurocl")
    except (NeuroclError, OSError) as error:
        if os.environ.get("NEUROCL_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
