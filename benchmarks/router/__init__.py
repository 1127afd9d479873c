"""What the router costs, alone and beside vllm-router, and how it stands up to failing engines."""
