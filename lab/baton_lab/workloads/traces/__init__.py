"""Reads recorded traffic. The content tells which format a file has; its name does not matter."""

from baton_lab.workloads.traces.loading import Trace, load_trace, read_trace, trace_files
from baton_lab.workloads.traces.sessions import load_sessions, session_files

__all__ = ["Trace", "load_sessions", "load_trace", "read_trace", "session_files", "trace_files"]
