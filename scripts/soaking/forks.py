"""Jobs as forks of this process."""

import gc
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.process import BaseProcess

from neurocl.errors import NeuroclError

FORK = multiprocessing.get_context("fork")
# The exit code of a job that ended with a message and no traceback.
PLAIN_ERROR = 7
# Only bounds a hang.
PATIENCE = 600


def require(holds: object, otherwise: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {otherwise}")


def _as_rank(work: Callable[[], object], variables: dict[str, object]) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        work()
    except (NeuroclError, OSError) as error:
        if "File too large" not in str(error):
            raise
        os._exit(PLAIN_ERROR)


def start(work: Callable[[], object], ranks: int = 1) -> list[BaseProcess]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    group = address | {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables = [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] if ranks > 1 else [{}]
    job: list[BaseProcess] = [FORK.Process(target=_as_rank, args=(work, own), daemon=True) for own in variables]
    for process in job:
        process.start()
    return job


def ended(process: BaseProcess) -> int | None:
    process.join(PATIENCE)
    return process.exitcode


def kill(job: list[BaseProcess]) -> list[int | None]:
    for process in job:
        process.kill()
    return [ended(process) for process in job]


def finish(work: Callable[[], object], ranks: int = 1) -> None:
    codes = [ended(process) for process in start(work, ranks)]
    require(codes == [0] * ranks, f"a job that was left alone ended with {codes}.")


def import_what_it_needs(work: Callable[[], object]) -> None:
    """Once, rather than in every job. The work itself runs in a fork, since a process group's threads survive none."""
    listener, speaker = FORK.Pipe(duplex=False)
    (process,) = start(lambda: (work(), speaker.send([*sys.modules])))
    speaker.close()
    for name in listener.recv():
        # Some modules are made on the fly.
        with suppress(ImportError):
            import_module(name)
    process.join()
    gc.freeze()
