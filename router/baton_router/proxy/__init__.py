"""One request from its arrival to its end. Start at `RequestHandler.run` in handler.py."""
