import json

import pytest

from baton_lab.workloads import load_trace


@pytest.fixture
def load(tmp_path):
    """Reads a file with these bytes, this text, or these rows as JSONL."""

    def load(content, **options):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_trace(path, **options)

    return load
