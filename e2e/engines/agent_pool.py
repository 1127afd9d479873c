"""The fixture `agent_pool`. A test file gets it with `pytest_plugins = ["e2e.engines.agent_pool"]`.

Importing the fixture instead would start a pool for each file.
"""

import pytest

from e2e.engines.scripted_pool import scripted_pool


@pytest.fixture(scope="session")
def agent_pool(vllm, tmp_path_factory):
    """A ScriptedPool of one prefill and two decode engines, with the parsers `hermes` and `qwen3`."""
    with scripted_pool(
        vllm,
        tmp_path_factory.mktemp("agent_pool"),
        tool_parser="hermes",
        reasoning_parser="qwen3",
        prefill=1,
        decode=2,
        args=["--enable-tokenizer-info-endpoint"],
    ) as running:
        yield running


@pytest.fixture(autouse=True)
def _reset_agent_pool(request):
    if "agent_pool" in request.fixturenames:
        request.getfixturevalue("agent_pool").reset()
