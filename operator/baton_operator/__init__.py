"""The Kubernetes operator. Internal.

Start at `reconcile.py`, which calls the folders `observe`, `autoscaling`, `decide`, `apply` and `report` in that order.
"""
