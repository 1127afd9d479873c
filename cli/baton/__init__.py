"""Baton serves a language model on separate prefill and decode vLLM engines."""
