"""An engine as a job step, which `srun` stands for on this machine.

`srun` answers SIGTERM by killing its step outright, and if it is killed with its whole group the step runs on. So it
gets no signal. It forwards its standard input, and with that the watchdog's pipe reaches the engine's node.
"""

import contextlib
import re
import subprocess
from dataclasses import dataclass, field

from baton.runner.process import Process
from baton.runner.slurm.job import Job
from baton_core.errors import BatonError

_END_SECONDS = 5.0  # after this, the step's node is taken to be unreachable
# These lines of `srun` would pass for the cause of a failure, and hide the real one.
_SRUN_ECHO = re.compile(
    r'^(srun: (error: \S+: task 0: |Job step aborted|.*(Terminating|Terminated) StepId)|Try "srun --help").*\n',
    re.MULTILINE,
)


@dataclass(eq=False, kw_only=True)
class Step(Process):
    job: Job
    node: str
    srun: list[str] = field(repr=False)
    workers: list["Step"] = field(default_factory=list)  # on the further nodes of an engine that spans several

    @property
    def nodes(self) -> list[str]:
        return [step.node for step in (self, *self.workers)]

    @property
    def place(self) -> str:
        return f"on {', '.join(self.nodes)}"

    def start(self) -> None:
        super().start()
        for worker in self.workers:
            worker.start()

    def failed_part(self) -> Process:
        return next((step for step in (self, *self.workers) if step.exit_status()), self)

    def why_lost(self) -> str | None:
        try:
            left = self.job.gpus_by_node()
        except BatonError:  # the controller may come back
            return None
        if not left:
            return f"Slurm job {self.job.id} has ended"
        gone = [node for node in self.nodes if node not in left]
        return f"Slurm job {self.job.id} has lost {', '.join(gone)}" if gone else None

    def terminate(self) -> None:
        for step in (self, *self.workers):
            child = step._child
            if child and child.stdin and child.poll() is None:
                with contextlib.suppress(BrokenPipeError):
                    child.stdin.write(b"\n")

    def stop(self, grace_seconds: float = 0) -> None:
        super().stop(grace_seconds)
        for worker in self.workers:
            worker.stop()

    def output(self) -> str:
        return _SRUN_ECHO.sub("", super().output())

    def _launcher(self, command: list[str]) -> list[str]:
        return [*self.srun, *command]

    def _kill(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin
        child.stdin.close()
        try:
            child.wait(_END_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()  # `srun` has a second process, which then asks Slurm to cancel the step


def step_name(pool: str, engine: str, port: int) -> str:
    """As `squeue --steps` shows it. All of an engine's steps end with its port, by which `nodes_of` finds them."""
    return f"{pool}-{engine}:{port}"


def nodes_of(port: int, steps: list[tuple[str, str]]) -> list[str]:
    """The nodes of the engine that listens on this port, in the order of their ranks."""
    own = [(len(name), name, node) for name, node in steps if name.endswith(f":{port}")]
    return [node for _, _, node in sorted(own)]
