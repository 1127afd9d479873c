"""The Kubernetes operator. Internal."""
