"""The streams of Messages and Responses, whose events each have a type."""
