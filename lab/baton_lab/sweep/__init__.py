"""Sweeps: a grid of pools and workloads, each deployed, measured and torn down in turn."""
