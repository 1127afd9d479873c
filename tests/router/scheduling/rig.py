"""A scheduler with a clock that tests move, and engines that do only what tests tell them."""

import random
from collections import Counter
from typing import get_args

from baton_core.pool.scheduling import Objectives, PolicyName, Scheduling
from baton_core.vllm.metrics import Sample
from baton_router.scheduling import Engine, Job, Scheduler

POLICIES = get_args(PolicyName)


def blocks(name, count):
    return [hash((name, index)) for index in range(count)]


class Rig:
    def __init__(self, prefill=2, decode=2, capacity=None, objectives=None, **settings):
        self.now = 100.0
        self.capacity = capacity
        self.scheduler = Scheduler(
            Scheduling(**settings), objectives or Objectives(), lambda: self.now, random.Random(1)
        )
        self.prefill = [self.add(f"prefill-{n}", "prefill") for n in range(prefill)]
        self.decode = [self.add(f"decode-{n}", "decode") for n in range(decode)]

    def add(self, name, role, **fields):
        engine = Engine(name, role, **fields)
        self.scheduler.add(engine)
        if self.capacity:
            self.scrape(engine)
        self.scheduler.set_usable(engine, True)
        return engine

    def scrape(self, engine, running=0, waiting=0, kv_usage=0.0, **counters):
        self.scheduler.observe(engine, Sample(running, waiting, kv_usage, self.capacity, **counters))

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.tick()

    def submit(self, tokens=4096, prefix=None, **fields):
        job = Job(tokens, blocks=blocks(prefix, tokens // 256) if prefix is not None else (), **fields)
        self.scheduler.submit(job)
        return job

    def start(self, job):
        """Takes a placed job to its first token."""
        self.scheduler.prefilled(job, None, None)
        self.scheduler.started(job)
        job.generated, job.migratable = 1, True
        return job

    def serve(self, tokens=4096, prefix=None, seconds=0.0, **fields):
        job = self.submit(tokens, prefix, **fields)
        self.now += seconds
        self.scheduler.finish(self.start(job), True)
        return job.placement


def spread(jobs, step):
    return Counter(getattr(job.placement, step) for job in jobs)
