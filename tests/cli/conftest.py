import signal

import pytest


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
