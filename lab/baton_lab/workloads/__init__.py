"""The traffic that the simulator and the load generator both play: recorded traces and generated requests."""

from baton_lab.workloads.arrivals import (
    Arrivals,
    arrival_rate,
    at_rate,
    between,
    closed_loop,
    timed_loop,
    with_fresh_prefixes,
)
from baton_lab.workloads.prompts import messages, prompt
from baton_lab.workloads.request import ANY, BLOCK_TOKENS, Message, Part, Request
from baton_lab.workloads.sessions import load_sessions, session_files
from baton_lab.workloads.traces import load_trace
from baton_lab.workloads.workload import Workload

__all__ = [
    "ANY",
    "BLOCK_TOKENS",
    "Arrivals",
    "Message",
    "Part",
    "Request",
    "Workload",
    "arrival_rate",
    "at_rate",
    "between",
    "closed_loop",
    "load_sessions",
    "load_trace",
    "messages",
    "prompt",
    "session_files",
    "timed_loop",
    "with_fresh_prefixes",
]
