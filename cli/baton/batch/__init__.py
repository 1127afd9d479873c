"""`baton batch`: a file of requests in, a file of results out, both in OpenAI's batch format."""
