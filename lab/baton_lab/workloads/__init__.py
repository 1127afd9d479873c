"""The traffic that the simulator and the load generator both play: recorded traces and generated requests."""

from baton_lab.workloads.arrivals import (
    Arrivals,
    arrival_rate,
    at_rate,
    between,
    closed_loop,
    request_count,
    timed_loop,
    with_fresh_prefixes,
)
from baton_lab.workloads.prompts import messages, prompt
from baton_lab.workloads.request import ANY, BLOCK_TOKENS, Message, Part, Request
from baton_lab.workloads.traces import load_sessions, load_trace, session_files, trace_files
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
    "request_count",
    "session_files",
    "timed_loop",
    "trace_files",
    "with_fresh_prefixes",
]
