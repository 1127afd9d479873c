"""What clients see: the route table, API keys, one module for each protocol, and the admin port."""
