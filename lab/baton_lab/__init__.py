"""The simulator and the measuring tools. Internal."""
