"""Engines as steps of the Slurm job that we are in (docs/slurm.md)."""
