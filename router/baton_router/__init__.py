"""The OpenAI-compatible router. Internal."""
