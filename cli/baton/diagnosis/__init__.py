"""What `baton status` and `baton doctor` find out about a running pool."""
