"""A real Slurm on loopback: two nodes, and a third for pre-emption, that are all this machine."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.launching import free_port
from tests.waiting import wait_until

NODES = ("n1", "n2", "n3")
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MinJobAge=3600
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=16
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=16
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} CPUs=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=cheap Nodes=n3 PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=n3 PriorityTier=2
"""


def why_not():
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        return (
            f"needs {', '.join(missing)}: apt-get install --no-install-recommends slurmctld slurmd slurm-client munge"
        )
    if os.geteuid():
        return "slurmd needs root"
    # The daemons listen at the address of the host's name.
    with suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    return "the host's name is not a loopback address, so the daemons would be reachable from outside"


class Cluster:
    def __init__(self, folder):
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.environment = {name: v for name, v in os.environ.items() if "SLURM" not in name} | self.variables

    def ask(self, *command):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout.strip()

    def job(self, job):
        fields = self.ask("scontrol", "-o", "show", "job", job).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)


def _stop(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()


@contextmanager
def running_cluster():
    with ExitStack() as stack:
        # A short path, for the sockets' sake.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        folder.chmod(0o755)
        for name in ("state", *NODES):
            (folder / name).mkdir()
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        host, ports = socket.gethostname().split(".")[0], [free_port() for _ in range(4)]
        (folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=folder, ports=ports))
        cluster, log, daemons = Cluster(folder), stack.enter_context((folder / "log").open("w")), []

        def start(name, *options):
            command = [shutil.which(name, path=_PATH), *options]
            daemons.append(subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log))
            stack.callback(_stop, daemons[-1])

        def is_up():
            assert all(daemon.poll() is None for daemon in daemons), (folder / "log").read_text()
            return cluster.ask("sinfo", "-h", "-N", "-p", "main,cheap", "-o", "%t").split() == ["idle"] * len(NODES)

        files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.sock").exists)
        start("slurmctld", "-D", "-c")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(is_up)
        sockets = [found for daemon in daemons for found in psutil.Process(daemon.pid).net_connections()]
        assert sockets and all(found.laddr.ip.startswith("127.") for found in sockets)
        try:
            yield cluster
        finally:
            if jobs := cluster.ask("squeue", "-h", "-o", "%i").split():
                cluster.ask("scancel", *jobs)
                wait_until(lambda: not cluster.ask("squeue", "-h"))
