"""What Baton knows of vLLM: its command line, flags, requests, KV handoff, metrics and logs. See docs/vllm.md."""
