"""For the fast tests and the end-to-end ones alike."""

import signal


def pytest_configure():
    """A shell starts a background job with SIGINT ignored. The commands that tests interrupt would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
