"""Relaying a streamed reply, and carrying it on from another engine."""
