"""The load generator: plays a workload against OpenAI-compatible endpoints in real time."""

from baton_lab.load.generator import run_load
from baton_lab.load.target import Target, served_model

__all__ = ["Target", "run_load", "served_model"]
