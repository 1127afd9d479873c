import json
import shutil
import tarfile

import pytest

from baton_core.errors import InputError
from baton_lab.workloads import Workload, load_sessions, load_trace, prompt
from tests.lab.workloads.playing import shapes, shared_tokens


def turn(blocks, pause=0, **fields):
    ids = list(range(1, blocks + 1))
    return {"type": "n", "in": 64 * blocks + 8, "out": 20, "think_time": pause, "hash_ids": ids} | fields


def session(*turns, **fields):
    return json.dumps({"block_size": 64, "tool_tokens": 900, "requests": turns} | fields, indent=1)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "sessions"
    folder.mkdir()
    (folder / "a.json").write_text(session(turn(200), turn(210, 12), turn(400, 5000), turn(150, 1)))
    (folder / "b.json").write_text(session(turn(300), turn(310, 3)))
    (folder / "README.md").write_text("Not a session")
    (folder / "._a.json").write_bytes(b"\x00\x05")
    return folder


def test_each_file_is_a_conversation_whose_long_pauses_are_cut(folder):
    pauses = [(request.at, request.after) for request in load_trace(folder)]
    assert pauses == [(0, None), (12, 0), (60, 1), (1, 2), (0, None), (3, 4)]


def test_files_share_the_system_prompt_and_nothing_more_whatever_their_ids(folder):
    first, second, *_, other, _ = load_trace(folder)
    assert (shared_tokens(first, second), shared_tokens(first, other)) == (200 * 64, 8192)
    assert prompt(first).split()[:8192] == prompt(other).split()[:8192]
    assert len(second.parts) == 3


def test_a_prompt_shares_only_what_comes_before_a_changed_block(load):
    edited = turn(200)
    edited["hash_ids"][150] = 999
    assert shared_tokens(*load(session(turn(200), edited))) == 150 * 64


def test_a_session_ends_at_its_first_prompt_above_the_limit(folder):
    requests = Workload(trace=folder, max_length=19_220, concurrency=2).build()
    assert [request.input_tokens for request in requests] == [12_808, 13_448, 19_200]
    with pytest.raises(InputError, match="no session starts with a prompt within the length limit of 1,000"):
        load_sessions([folder / "a.json"], 1000)


def test_a_subagents_requests_take_the_place_of_its_time_in_the_pause(load):
    subagent = {"type": "subagent", "duration_ms": 40_000, "requests": [turn(1), turn(2, 4)]}
    requests = load(session(turn(200), subagent, turn(210, 45)))
    assert shapes(requests) == [(0, 12_808, 20, None), (0, 72, 20, 0), (4, 136, 20, 1), (5, 13_448, 20, 2)]


def test_a_missing_pause_is_taken_from_the_times(load):
    assert load(session(turn(1, t=10, api_time=2), turn(2, None, t=19)))[1].at == 7


def test_an_archive_reads_like_its_folder(folder, tmp_path):
    with tarfile.open(tmp_path / "sessions.tar.xz", "w:xz", preset=0) as archive:
        archive.add(folder, "sessions")
    assert load_trace(tmp_path / "sessions.tar.xz") == load_trace(folder)
    (tmp_path / "cut.tar.xz").write_bytes((tmp_path / "sessions.tar.xz").read_bytes()[:300])
    with pytest.raises(InputError, match=r"cut\.tar\.xz: "):
        load_trace(tmp_path / "cut.tar.xz")


@pytest.mark.parametrize("kind", ["zip", "bztar"])
def test_other_kinds_of_archive_read_alike(folder, tmp_path, kind):
    archive = shutil.make_archive(str(tmp_path / "saved"), kind, tmp_path, "sessions")
    assert load_sessions(sorted(folder.glob("[ab].json"))) == load_trace(archive)


def test_a_rate_starts_the_sessions_and_a_seed_shuffles_them(folder):
    requests = Workload(trace=folder, rate=1, cv=0).build()
    assert [request.at for request in requests if not request.is_follow_up] == [0, 3]
    assert {Workload(trace=folder, seed=seed).build()[0].input_tokens for seed in range(4)} == {12_808, 19_208}


def test_a_limit_on_requests_leaves_every_user_a_session(folder):
    requests = Workload(trace=folder, concurrency=2, requests=3).build()
    assert [request.after for request in requests] == [None, 0, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (session(), "holds no requests"),
        (session(turn(1))[:-9], "not a coding-agent session: .*truncated"),
        ('{"name": "notes"}', "not a coding-agent session: .*block_size"),
        (session(turn(1), turn(1, out=-1)), r"not a coding-agent session: .*requests\[1\].out"),
        (session(turn(1), turn(1, out=None)), r"requests\[1\]: needs both `in` and `out`"),
        (session(turn(9), block_size=512), r"requests\[0\]: 9 hash_ids are too many"),
        (session(turn(1), hash_id_scope="global"), "not a coding-agent session: .*hash_id_scope"),
    ],
    ids=range(7),
)
def test_a_bad_session_is_refused_with_its_file_and_field(folder, content, message):
    (folder / "c.json").write_text(content)
    with pytest.raises(InputError, match=f"c.json: {message}"):
        load_trace(folder)


def test_a_folder_of_something_else_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.json file"):
        load_trace(tmp_path)
