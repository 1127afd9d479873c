"""The InferencePool model and what Baton knows about vLLM. Internal."""
