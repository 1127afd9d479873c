"""The scheduling policies, one to a file."""
