"""Sizes a pool's roles from its load.

`scrape` and `step` do the I/O. The rest takes a snapshot and returns a decision, and the simulator runs it unchanged.
"""
