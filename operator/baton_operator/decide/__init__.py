"""The second step of a reconcile: compare what exists with the spec, and choose what to do. No I/O is done here."""
