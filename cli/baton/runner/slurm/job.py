"""Asks Slurm about a job, and says how to start a step in it.

It reads the commands' text, since their JSON needs a plugin that many clusters lack, and changes between releases.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton_core.errors import BatonError, InputError

JOB_VARIABLE = "SLURM_JOB_ID"
_COMMAND_SECONDS = 60
_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
# As in `Nodes=n[1-2] CPU_IDs=0-31 Mem=32000 GRES=gpu:h100:4(IDX:0-3)`.
_NODE_DETAILS = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", re.MULTILINE)
_GPU_COUNT = re.compile(r"(?:^|,)gpu:(?:[^:,]+:)?(\d+)\(")
# Slurm's commands take most of these as options, so what was asked for the whole job would be asked for each step.
_OPTION_PREFIXES = ("SLURM_", "SRUN_", "SQUEUE_", "SCONTROL_")
_SITE_PREFIXES = ("SLURM_CONF", "SLURM_SPANK_", "SLURM_SACK_")


@dataclass(frozen=True)
class Job:
    id: str

    @classmethod
    def current(cls) -> "Job":
        job_id = os.environ.get(JOB_VARIABLE, "")
        if not job_id.isdecimal():
            raise InputError(f"this is not a Slurm job, since {JOB_VARIABLE} is not set: run it under sbatch or salloc")
        return cls(job_id)

    def gpus_by_node(self) -> dict[str, int]:
        """The nodes that it has now, in Slurm's order. There are none once it has ended."""
        record = self._record()
        if _field(record, "JobState") not in _LIVE_STATES:
            return {}
        counts = dict.fromkeys(_expand(_field(record, "NodeList")), 0)
        for nodes, resources in _NODE_DETAILS.findall(record):
            gpus = sum(map(int, _GPU_COUNT.findall(resources)))
            counts |= {node: gpus for node in _expand(nodes) if node in counts}
        return counts

    def steps(self) -> list[tuple[str, str]]:
        """The name of each running step, and its nodes."""
        listing = _ask("squeue", "--steps", "--noheader", f"--jobs={self.id}", "--format=%N %j")
        rows = [line.partition(" ") for line in listing.splitlines()]
        return [(name, nodes) for nodes, _, name in rows]

    def srun(self, name: str, node: str, *, gpus: int = 0, options: Sequence[str] = ()) -> list[str]:
        """The words ahead of a command that run it once on the node. It shares what the job has there."""
        defaults = ["--mpi=none", "--mem=0", "--export=ALL"]
        fixed = [
            f"--jobid={self.id}",
            f"--job-name={name}",
            f"--nodelist={node}",
            "--nodes=1",
            "--ntasks=1",
            "--overlap",
            f"--gres=gpu:{gpus}" if gpus else "--gres=none",
        ]
        return [_find("srun"), *defaults, *options, *fixed]

    def _record(self) -> str:
        try:
            records = _ask("scontrol", "--details", "show", "job", self.id)
        except BatonError as error:
            if "Invalid job id" not in str(error):  # Slurm forgets a job some minutes after it ends
                raise
            return ""
        # The id of an array's last job, or of a heterogeneous job's first part, also stands for the others.
        own = (record for record in re.split(r"(?m)^(?=JobId=)", records) if record.startswith(f"JobId={self.id} "))
        return next(own, "")


def node_hosts(nodes: Sequence[str]) -> dict[str, str]:
    """The name or address by which Slurm itself reaches each node."""
    records = _ask("scontrol", "--oneliner", "show", "node", ",".join(nodes)).splitlines()
    return {_field(record, "NodeName"): _field(record, "NodeAddr") for record in records}


def without_job_options(env: Mapping[str, str]) -> dict[str, str]:
    """An environment for Slurm's commands. A step gets variables of its own from Slurm."""
    return {
        name: value
        for name, value in env.items()
        if name.startswith(_SITE_PREFIXES) or not name.startswith(_OPTION_PREFIXES)
    }


def run(command: Sequence[str], *, stdin: str = "", seconds: float = _COMMAND_SECONDS) -> str:
    """The output of one of Slurm's commands."""
    program = command[0].rpartition("/")[2]
    env = without_job_options(os.environ)
    try:
        done = subprocess.run(command, input=stdin, env=env, capture_output=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        raise BatonError(f"{program} gave no answer in {seconds:.0f} s") from None
    except OSError as error:
        raise BatonError(f"{program} could not be started: {error.strerror}") from None
    if done.returncode:
        raise BatonError(f"{program} failed: {' '.join((done.stderr or done.stdout).split())[-400:]}")
    return done.stdout


def _ask(program: str, *args: str) -> str:
    return run([_find(program), *args])


def _find(program: str) -> str:
    path = shutil.which(program)
    if not path:
        raise BatonError(f"Slurm's `{program}` is not on PATH")
    return path


def _field(record: str, name: str) -> str:
    found = re.search(rf"(?:^|\s){name}=(\S*)", record)
    return found[1] if found else ""


def _expand(nodes: str) -> list[str]:
    """From `n[1-2]` to each name."""
    return _ask("scontrol", "show", "hostnames", nodes).split()
