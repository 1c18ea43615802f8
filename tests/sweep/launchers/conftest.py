"""A real one-node Slurm cluster on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import wait_until
from tools import run_command

DAEMON_SEARCH_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
DAEMONS = {name: shutil.which(name, path=DAEMON_SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd")}
SLURM_CONF = """
ClusterName=test
SlurmUser={user}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={directory}/munge,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0,max_array_tasks=4
SlurmdParameters=config_overrides
MaxArraySize=7
KillWait=1
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes={host} Default=YES State=UP
# The remaining partitions accept jobs and never run them. No daemon serves the GPU node.
NodeName=gpu-node NodeHostname=gpu-node NodeAddr=127.0.0.1 Port={gpu_port} CPUs=4 Gres=gpu:a100:1 Features=fast
PartitionName=gpu Nodes=gpu-node State=DOWN
PartitionName=stopped Nodes={host} State=DOWN
PartitionName=short Nodes={host} State=DOWN MaxTime=30
PartitionName=hidden Nodes={host} State=DOWN Hidden=YES
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def slurm_conf_path():
    """Start the daemons, and yield the path of their configuration."""
    if not all(DAEMONS.values()) or os.geteuid() != 0:
        assert not os.environ.get("TTA_BENCH_REQUIRE_TOOLS"), "Slurm's daemons are required, as root"
        pytest.skip("requires Slurm's daemons and munge, as root")
    # pytest's temporary paths can exceed the length limit of a Unix socket's path.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, pytest.MonkeyPatch.context() as patch:
        directory = Path(name)
        (directory / "key").write_bytes(os.urandom(128))
        (directory / "key").chmod(0o600)
        ports = {f"{name}_port": find_free_port() for name in ("controller", "node", "gpu")}
        host = socket.gethostname().partition(".")[0]
        path = directory / "slurm.conf"
        path.write_text(SLURM_CONF.format(user=getpass.getuser(), host=host, directory=directory, **ports))
        patch.setenv("SLURM_CONF", str(path))
        file_options = [f"--{kind}-file={directory}/{kind}" for kind in ("key", "pid", "log", "seed")]
        no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        munge_command = [DAEMONS["munged"], "-F", "-f", f"--socket={directory}/munge", *file_options]
        processes = [subprocess.Popen(munge_command, **no_output)]
        try:
            wait_until((directory / "munge").exists, 30)
            processes += [subprocess.Popen([DAEMONS[daemon], "-D"], **no_output) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: "idle" in run_command("sinfo", "--noheader", "--partition=main"), 60)
            yield path
        finally:
            for process in reversed(processes):
                process.terminate()
                process.wait()


@pytest.fixture
def cluster(slurm_conf_path):
    """The environment variables that select the cluster, whose queue is emptied after the test."""
    yield {"SLURM_CONF": str(slurm_conf_path)}
    environment = {"PATH": DAEMON_SEARCH_PATH, "SLURM_CONF": str(slurm_conf_path)}
    run_command("scancel", "--me", env=environment)
    wait_until(lambda: not run_command("squeue", "--all", "--noheader", env=environment), 60)
