import os

import pytest

from baton_router.telemetry.stderr import MAX_UNWRITTEN_BYTES, LossyStream


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_is_either_written_whole_and_in_order_or_counted(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    stream = LossyStream(writing)
    lines = [f"{number:05} {'é' * (number % 3000)}\n" for number in range(2000)]
    for line in lines:
        print(line[:-1], file=stream)
    assert not stream.drain(0.05)
    with os.fdopen(reading, encoding="utf-8") as reader:
        written = [reader.readline() for _ in range(len(lines) - stream.dropped_lines)]
        assert stream.drain(30)
        stream.write("it goes on\n")
        assert reader.readline() == "it goes on\n"
    assert os.get_blocking(writing) == blocking
    os.close(writing)
    assert written == sorted(set(written) & set(lines))
    assert MAX_UNWRITTEN_BYTES / 2 < len("".join(written).encode()) < MAX_UNWRITTEN_BYTES * 1.5
