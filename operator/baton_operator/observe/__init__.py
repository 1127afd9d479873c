"""The first step of a reconcile: read what exists, and name what is wrong with it. Nothing here writes."""
