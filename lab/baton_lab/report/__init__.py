"""Results as files: CSV, JSON and a page."""
