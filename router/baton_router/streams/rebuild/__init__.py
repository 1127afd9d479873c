"""Resumes a reply from its reasoning, text and tool calls, where its token ids are not enough."""
