"""The HTTP server, HTTP client and SSE framing of the request path. They know nothing of models or engines."""
