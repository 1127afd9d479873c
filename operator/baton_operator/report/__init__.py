"""The last step of a reconcile: say what state the pool is in, in its status and in events."""
