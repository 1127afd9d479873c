"""The third step of a reconcile: write the objects and delete the pods. A paused pool skips it."""
