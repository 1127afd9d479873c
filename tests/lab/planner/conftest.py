import os

import pytest

from baton_lab.planner import judge, open_loop
from baton_lab.simulator import sustained


@pytest.fixture
def brief_runs(monkeypatch):
    """A plan takes dozens of runs. That each lasts ten minutes is tested in simulator/test_search.py."""
    monkeypatch.setattr(os, "cpu_count", lambda: 1)  # worker processes would not see these changes
    monkeypatch.setattr(sustained, "SUSTAINED_SECONDS", 5)
    monkeypatch.setattr(sustained, "WINDOW_IN_TTFT_BOUNDS", 0)
    for module in (judge, open_loop):
        monkeypatch.setattr(module, "SHORT_RUN_REQUESTS", 100)
