"""One request from its arrival to its end. Start at handler.py."""
