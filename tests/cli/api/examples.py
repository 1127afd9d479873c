"""Runs the examples in docs/python.md."""

import contextlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "docs" / "python.md"


def run_examples(url, embedding_url, adapter):
    """In order and in one namespace, as a reader would, changing only what names the reader's own pools."""
    page = PAGE.read_text()
    for written, actual in [("http://127.0.0.1:8000", url), ("http://127.0.0.1:8001", embedding_url), ("sql", adapter)]:
        assert f'"{written}"' in page
        page = page.replace(f'"{written}"', f'"{actual}"')
    examples = list(re.finditer(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    assert len(examples) == page.count("```") // 2
    namespace = {"__name__": "examples"}
    with contextlib.chdir(ROOT):
        for example in examples:
            lines_above = "\n" * page.count("\n", 0, example.start(1))  # so that a traceback points into the page
            exec(compile(lines_above + example[1], PAGE, "exec"), namespace)
