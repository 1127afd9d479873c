"""Plays a workload against a pool on a virtual clock, with the router's own scheduler and a model of the engines."""

from baton_lab.simulator.outcome import EngineUse, SimulatedRun
from baton_lab.simulator.search import Capacity, capacity
from baton_lab.simulator.servers import EngineView
from baton_lab.simulator.simulation import Controller, simulate

__all__ = ["Capacity", "Controller", "EngineUse", "EngineView", "SimulatedRun", "capacity", "simulate"]
