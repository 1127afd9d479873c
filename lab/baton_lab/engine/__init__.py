"""A simulated vLLM engine: one model of its behaviour, stepped by the simulator or served over HTTP."""
