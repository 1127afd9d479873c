import ast
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import baton


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_exported_names_are_these():
    assert baton.__all__ == [
        "AsyncPool",
        "AsyncQueue",
        "BatonError",
        "ChatOptions",
        "Completion",
        "EmbedOptions",
        "Embedding",
        "InputError",
        "Logprob",
        "Output",
        "Pool",
        "Queue",
        "RequestError",
        "RequestTimeoutError",
        "SamplingOptions",
        "UnreachableError",
        "Usage",
    ]


def test_type_checkers_see_each_name_that_is_exported():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(baton))) if isinstance(node, ast.ImportFrom)]
    declared = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert declared == {name: getattr(baton, name).__module__ for name in baton.__all__}
    assert Path(baton.__file__).with_name("py.typed").exists()


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="LLM"):
        _ = baton.LLM


def test_importing_baton_loads_nothing_else():
    assert modules_after("import baton") - modules_after("import importlib, typing") == {"baton"}


def test_a_pool_at_a_url_loads_nothing_heavy():
    loaded = modules_after("import baton; baton.Pool('http://127.0.0.1:1')")
    assert not loaded & {"torch", "numpy", "pydantic", "kopf", "starlette", "baton_router", "baton_lab"}


@pytest.mark.parametrize(("blocking", "twin"), [("Pool", "AsyncPool"), ("Queue", "AsyncQueue")])
def test_the_blocking_and_async_forms_have_the_same_methods(blocking, twin):
    def methods(name):
        members = inspect.getmembers(getattr(baton, name))
        return {name: member.__doc__ for name, member in members if not name.startswith("_")}

    assert methods(blocking) == methods(twin)


def test_every_exception_is_a_baton_error_that_survives_pickling():
    for kind in (getattr(baton, name) for name in baton.__all__ if name.endswith("Error")):
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert isinstance(copy, baton.BatonError)
        assert (type(copy), str(copy)) == (kind, "why")
    assert pickle.loads(pickle.dumps(baton.RequestError("why", 400))).status == 400
