"""Real Slurm with three virtual nodes of two made-up GPUs each. It needs root.

It has network and process namespaces of its own, so it reaches nothing and leaves nothing.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.jobs import ROOT, wait_for

PROGRAMS = ROOT / ".tools/slurm/usr"
NODES = ("n1", "n2", "n3")
_LIBRARIES = next(PROGRAMS.glob("lib/*-linux-gnu"), PROGRAMS)
_OWN_PROGRAMS = ("bash", "sleep", "munged", "slurmctld", "slurmscriptd", "slurmd")
_POLL_S = 0.5
# As the first process of its namespace, the shell reaps the orphans.
_INIT = "ip link set lo up && ip addr add {address} dev lo && echo up && sleep infinity & wait"
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
PluginDir={libraries}/slurm-wlm
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
{nodes}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=10
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=off
"""


class Slurm:
    def __init__(self, node_address="127.0.0.1"):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm", dir="/tmp"))
        self._daemons = []
        programs = [Path(sys.executable).parent, PROGRAMS / "bin", PROGRAMS / "sbin"]
        self._environment = os.environ | {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "LD_LIBRARY_PATH": f"{_LIBRARIES}:{_LIBRARIES}/slurm-wlm",
            "SLURM_CONF": f"{self.folder}/slurm.conf",
            "PYTHONPATH": str(ROOT),  # for the test doubles
        }
        self._write_config(node_address)
        # Slurm resolves no name while 127.0.0.1 is the only address.
        second_address = "127.0.0.2" if node_address == "127.0.0.1" else node_address
        namespaces = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        init = _INIT.format(address=f"{second_address}/8")
        self._holder = subprocess.Popen([*namespaces, "bash", "-c", init], stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n", "Slurm's tests need root, and iproute2."
        (self._init,) = psutil.Process(self._holder.pid).children()
        try:
            self._start_daemons()
        except BaseException:
            self.close()
            raise

    def run(self, *command, check=True):
        done = subprocess.run(
            self._inside(command), env=self._environment, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def sbatch(self, *arguments):
        """Returns the job's id."""
        output = f"--output={self.folder}/%j.out"
        return self.run("sbatch", "--parsable", output, *arguments).stdout.strip()

    def printed_by(self, job_id):
        return (self.folder / f"{job_id}.out").read_text()

    def field_of(self, job_id, name):
        time.sleep(_POLL_S)
        details = self.run("scontrol", "--oneliner", "show", "job", job_id).stdout
        return details.partition(f" {name}=")[2].split()[0]

    def wait_until_ended(self, job_id):
        """Returns the job's state."""
        going_on = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        wait_for(lambda: self.field_of(job_id, "JobState") not in going_on)
        return self.field_of(job_id, "JobState")

    def start_requeued(self, job_id):
        """Slurm would hold a requeued job back for two minutes."""
        wait_for(lambda: self.field_of(job_id, "JobState") not in ("RUNNING", "COMPLETING"))
        assert self.field_of(job_id, "JobState") == "PENDING", self.printed_by(job_id)
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")

    def processes_of_jobs(self):
        """Returns the commands of all that a job has started, wherever they have got to."""
        time.sleep(_POLL_S)
        namespace = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            try:
                is_inside = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                name = process.name()
                if is_inside and name not in _OWN_PROGRAMS:
                    found.append(" ".join(process.cmdline()) or name)
            except (OSError, psutil.Error):
                continue
        return found

    def close(self):
        self._holder.kill()
        self._holder.communicate()
        for daemon in self._daemons:
            daemon.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _inside(self, command):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount"]
        return [*enter, f"--wd={self.folder}", *map(str, command)]

    def _write_config(self, node_address):
        nodes = []
        gpus = []
        for port, name in enumerate(NODES, 17001):
            place = f"NodeHostname={name} NodeAddr={node_address} Port={port}"
            nodes.append(f"NodeName={name} {place} CPUs=4 RealMemory=4000 Gres=gpu:2")
            gpus.append(f"NodeName={name} Name=gpu File={self.folder}/{name}-gpu[0-1]\n")
            for number in range(2):  # each is a copy of /dev/null
                os.mknod(self.folder / f"{name}-gpu{number}", 0o20666, os.makedev(1, 3))
        host = socket.gethostname().partition(".")[0]
        settings = {"host": host, "libraries": _LIBRARIES, "folder": self.folder}
        (self.folder / "slurm.conf").write_text(_CONFIG.format(nodes="\n".join(nodes), **settings))
        (self.folder / "gres.conf").write_text("".join(gpus))

    def _start_daemons(self):
        self.run("mungekey", "--create", "--keyfile=munge.key")
        files = ["--key-file=munge.key", "--pid-file=munge.pid", "--seed-file=munge.seed"]
        self._start(
            "munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files
        )
        wait_for((self.folder / "munge.socket").exists, 30)
        self._start("slurmctld", "-D")
        for name in NODES:
            self._start("slurmd", "-D", "-N", name, "-d", PROGRAMS / "sbin/slurmstepd")
        count_idle = ("sinfo", "--noheader", "--partition=low", "--states=idle", "--format=%D")
        wait_for(lambda: self.run(*count_idle, check=False).stdout == "3\n", 60, _POLL_S)

    def _start(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemons.append(
            subprocess.Popen(self._inside(command), env=self._environment, **quiet)
        )
