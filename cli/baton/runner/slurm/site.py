"""Turns a pool into steps on the nodes and GPUs of a Slurm job.

Every step sees all the GPUs that the job has on its node, and Baton chooses among them, as it does on one machine.
Were Slurm to divide them, it would divide the CPUs and memory too, and hide from an engine the GPUs that it pulls from.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from baton.runner import engine
from baton.runner.health import is_healthy
from baton.runner.layout import KEYS_VARIABLE
from baton.runner.machine import LOOPBACK, Ports
from baton.runner.process import Process
from baton.runner.slurm import network, placement
from baton.runner.slurm.job import Job, node_hosts, without_job_options
from baton.runner.slurm.options import read_options
from baton.runner.slurm.placement import Shape
from baton.runner.slurm.step import Step, step_name
from baton_core.addresses import is_loopback
from baton_core.errors import BatonError, InputError
from baton_core.pool.names import Role
from baton_core.pool.spec import PoolSpec
from baton_core.vllm import launch

# Only Slurm knows what it calls the GPUs in a step, so they are chosen there, by position.
_CHOOSE_GPUS = """
CUDA_VISIBLE_DEVICES=$(echo "${CUDA_VISIBLE_DEVICES:?is not set by Slurm}," | cut -d, -f "$1")
shift
exec "$@"
"""
_UNTRUSTED = (
    "spec.model.updatable: vLLM's routes for changing weights take no key, so anyone on the cluster's network could"
    " use them. If you trust all who are on it, give --trusted-network, or trusted_network=True in Python"
)


@dataclass
class _Node:
    name: str
    address: str
    gpus: int
    taken_gpus: int
    steps: int = 0

    @property
    def free_gpus(self) -> int:
        return self.gpus - self.taken_gpus

    def add_step(self, gpus: int) -> list[str]:
        """The words ahead of its command that give it the next GPUs."""
        positions = f"{self.taken_gpus + 1}-{self.taken_gpus + gpus}"
        self.taken_gpus += gpus
        self.steps += 1
        return ["/bin/sh", "-c", _CHOOSE_GPUS, "sh", positions] if gpus else []


class SlurmSite:
    """The job that we are in. `first_gpu` counts over its nodes, in Slurm's order."""

    where = "in a Slurm job"
    is_on_network = True

    def __init__(
        self,
        vllm: Path | str | None = None,
        first_gpu: int = 0,
        *,
        srun_args: Sequence[str] | str = (),
        trusted_network: bool = False,
    ) -> None:
        self._srun_args = read_options(srun_args)
        self.job = Job.current()
        self._vllm = vllm
        self._first_gpu = first_gpu
        self._trusted_network = trusted_network
        self._nodes: dict[str, _Node] = {}

    def place(self, pool: str, spec: PoolSpec, ports: Ports, log_dir: Path, engine_key: str | None) -> list[Process]:
        if spec.model.updatable and not self._trusted_network:
            raise InputError(_UNTRUSTED)
        self._nodes = self._nodes or self._read_nodes()
        chosen = self._choose_nodes(spec)
        program = self._find_program(spec)
        engines: list[Process] = []
        for name, role in engine.roles_by_name(spec).items():
            nodes = [self._nodes[node] for node in chosen[name]]
            take_ports = partial(ports.take, is_free_there=partial(_is_free_on, nodes))
            port = take_ports()
            leader = engine.location(spec, nodes[0].address, port, take_ports(spec.role(role).data_parallel))
            meeting_port = take_ports(launch.MEETING_PORTS) if len(nodes) > 1 else 0
            # The workers of an engine on one node meet on loopback, out of other machines' reach.
            defaults = {"GLOO_SOCKET_IFNAME": "lo"} if len(nodes) == 1 else {}
            url = engine.url_of(leader)
            steps = []
            for rank, node in enumerate(nodes):
                part = f"{name}-worker-{rank}" if rank else name
                location = replace(leader, bind=node.address, address=node.address)
                command = [
                    *node.add_step(_shape(spec, role).gpus_per_node),
                    *program.command(spec, role, location),
                    *launch.node_args(spec, role, rank, leader.address, meeting_port),
                ]
                env = without_job_options(program.env(spec, role, location, defaults, engine_key))
                gpus = node.gpus if engine.uses_gpus(spec) else 0
                srun = self.job.srun(step_name(pool, part, port), node.name, gpus=gpus, options=self._srun_args)
                log = log_dir / f"{part}.log"
                probe = partial(is_healthy, url)
                steps.append(Step(part, role, url, log, command, env, probe, job=self.job, node=node.name, srun=srun))
            steps[0].workers = steps[1:]
            engines.append(steps[0])
        return engines

    def warnings(self, spec: PoolSpec) -> Iterator[str]:
        if spec.engine.image and not (self._srun_args or spec.engine.simulate):
            yield f"spec.engine.image has no effect {self.where}: name a container with --srun-args"
        if not is_loopback(os.environ.get("BATON_HOST") or LOOPBACK) and not os.environ.get(KEYS_VARIABLE):
            yield f"BATON_HOST opens the router to everyone on the cluster's network: set {KEYS_VARIABLE} too"

    def _read_nodes(self) -> dict[str, _Node]:
        gpus = self.job.gpus_by_node()
        if not gpus:
            raise BatonError(f"Slurm job {self.job.id} is not running")
        addresses = network.addresses(node_hosts(list(gpus)))
        nodes = {}
        to_skip = self._first_gpu
        for name, count in gpus.items():
            nodes[name] = _Node(name, addresses[name], count, taken_gpus=min(to_skip, count))
            to_skip -= nodes[name].taken_gpus
        return nodes

    def _choose_nodes(self, spec: PoolSpec) -> placement.Placement:
        shapes = {name: _shape(spec, role) for name, role in engine.roles_by_name(spec).items()}
        nodes = list(self._nodes.values())
        if not engine.uses_gpus(spec):
            nodes.sort(key=lambda node: node.steps)  # those of earlier pools
        free = {node.name: node.free_gpus for node in nodes}
        chosen = placement.place(shapes, free)
        if chosen:
            return chosen
        needed = placement.needs(shapes, max(node.gpus for node in nodes))
        raise InputError(_misfit(spec, needed, self.job, free))

    def _find_program(self, spec: PoolSpec) -> engine.Program:
        """With the user's options, a step may run in a container, whose vLLM cannot be seen from here."""
        if spec.engine.simulate or not self._srun_args:
            return engine.find_program(spec, self._vllm)
        tools = None
        with contextlib.suppress(BatonError):
            tools = engine.find_program(spec, self._vllm).tools
        return engine.Program((str(self._vllm or "vllm"), "serve"), tools=tools)


def _shape(spec: PoolSpec, role: Role) -> Shape:
    own = spec.role(role)
    return Shape(own.nodes, own.node_gpus if engine.uses_gpus(spec) else 0)


def _is_free_on(nodes: list[_Node], port: int) -> bool:
    return all(network.is_free(node.name, node.address, port) for node in nodes)


def _misfit(spec: PoolSpec, needed: Shape, job: Job, free_gpus: dict[str, int]) -> str:
    has = f"Slurm job {job.id} has {_count(len(free_gpus), 'node')}"
    if not needed.gpus_per_node:
        return f"an engine of the pool spans {needed.nodes} nodes, but {has}: ask for --nodes={needed.nodes}"
    engines = []
    for role, count in spec.counts().items():
        shape = _shape(spec, role)
        span = f" on each of {shape.nodes} nodes" if shape.nodes > 1 else ""
        if count:
            engines.append(f"{_count(count, f'{role} engine')} with {_count(shape.gpus_per_node, 'GPU')}{span}")
    listing = ", ".join(f"{node}: {count}" for node, count in free_gpus.items())
    return (
        f"the pool needs {_count(spec.gpus, 'GPU')}, for {' and '.join(engines)},"
        f" but {has} with {_count(sum(free_gpus.values()), 'GPU')} free ({listing})."
        f" By itself, the pool fits --nodes={needed.nodes} --gpus-per-node={needed.gpus_per_node}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
