import pytest

from baton_core.vllm.logs import cause

WORKER_FAILED = """\
\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 01-02 03:04:05 [core.py:1] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1]     raise ValueError(
\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 01-02 03:04:05 [core.py:1] torch.OutOfMemoryError: CUDA out of memory.
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}
"""
BAD_SETTING = """\
(APIServer pid=1) pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig
(APIServer pid=1)   Value error, max_model_len is too long [type=value_error, input_value=..., input_type=ArgsKwargs]
(APIServer pid=1)     For further information visit the documentation
"""


@pytest.mark.parametrize(
    ("log", "ending"),
    [
        (WORKER_FAILED, "torch.OutOfMemoryError: CUDA out of memory."),
        (WORKER_FAILED.splitlines()[-1], "Failed core proc(s): {}"),
        (BAD_SETTING, "ModelConfig Value error, max_model_len is too long"),
        ("usage: vllm [-h]\nvllm: error: unrecognized arguments: --x\n", "unrecognized arguments: --x"),
        ("KeyError: 1\n\nDuring handling, another occurred:\n\nOSError: gated\x07 repo\n", "OSError: gated repo"),
    ],
)
def test_the_cause_is_the_failure_that_the_others_echo(log, ending):
    assert cause(log).endswith(ending)


def test_a_log_with_no_failure_has_no_cause():
    assert cause("(APIServer pid=1) INFO 01-02 03:04:05 [a.py:1] Route: /ErrorPage, Methods: GET\n") is None
