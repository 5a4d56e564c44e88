"""Real launches. One costs many seconds, so a test module sends one function that runs all of its cases."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def environment(gpu=False, **changes):
    """For a child process: one thread, loopback only, and none of this process's rank variables."""
    inherited = ("ACCELERATE_", "MASTER_", "SLURM_", "RANK", "LOCAL_", "WORLD_SIZE", "DS_ACCELERATOR")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    # Some dependencies may be found only through PYTHONPATH.
    folders = os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")]))
    fixed = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": folders}
    return kept | fixed | {"PATH": f"{BIN}:{kept['PATH']}"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}) | changes


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(config="cpu2", *options, port=None):
    """`accelerate launch` with a shipped launch file; add the script and its arguments."""
    file = ROOT / "accelerate_configs" / f"{config}.yaml"
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port()]
    launch = [sys.executable, "-m", "accelerate.commands.launch"]
    return [str(word) for word in (*launch, "--config_file", file, *address, *options)]


def on_ranks(function, *arguments, config="cpu2", ranks=2, nodes=1, gpu=False, timeout=900):
    """Call a module-level function on each rank of a real launch, and return the ranks' results."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        (folder / "call").write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        with (folder / "output").open("w") as output:
            launchers = [
                subprocess.Popen(
                    [*launcher(config, "--num_processes", ranks, "--machine_rank", node, port=port), __file__, name],
                    env=environment(gpu),
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
                for node in range(nodes)
            ]
            try:
                codes = [process.wait(timeout) for process in launchers]
            finally:
                for process in launchers:
                    process.terminate()
        assert not any(codes), (folder / "output").read_text()[-8000:]
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(ranks)]


def _run_as_rank(folder):
    from neurocl.engine.backend.launch import join_ranks, leave_ranks

    module, name, arguments = pickle.loads((folder / "call").read_bytes())
    join_ranks(zero=False)
    result = getattr(import_module(module), name)(*arguments)
    (folder / f"result{os.environ.get('RANK', 0)}").write_bytes(pickle.dumps(result))
    leave_ranks()


if __name__ == "__main__":
    # This folder's subfolders would shadow libraries of the same name.
    sys.path.pop(0)
    _run_as_rank(Path(sys.argv[1]))
