"""The router's metrics, log and traces."""
