"""The checks of `baton doctor`. Each returns findings, and `doctor.py` runs them in order."""
