"""Starting ranks, and ending what was started."""

import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def python_on(ranks: int) -> list[str]:
    """The start of a command, to which a script or `-m MODULE` is added."""
    if ranks == 1:
        return [sys.executable]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--num_processes {ranks} --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    launch_file = str(ROOT / "accelerate_configs" / "4gpu.yaml")
    return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", launch_file, *options]


def kill_with_children(process: psutil.Popen) -> None:
    """A launcher's ranks have sessions of their own, so a signal to its group would miss them."""
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
