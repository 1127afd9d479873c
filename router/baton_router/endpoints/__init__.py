"""The engine servers that a router knows: their discovery, health and metrics."""
