import itertools

from baton_lab.workloads import Arrivals, Message, Request, Workload, prompt, timed_loop, with_fresh_prefixes
from tests.lab.workloads.playing import shared_tokens, starts

SESSION = Workload(input_tokens=96, prefix_tokens=32, turns=2, requests=2).build()


def test_a_timed_loop_repeats_its_conversations_and_starts_nothing_after_its_time():
    assert starts(timed_loop(SESSION, 1, 4.5)) == [0, 1, 2, 3, 4]


def test_a_timed_loop_has_a_conversation_for_every_user_and_none_is_cached_from_another():
    requests = timed_loop(SESSION, 3, 10)
    assert starts(requests).count(0) == 3
    arrivals = Arrivals(requests)
    openings = [arrivals.request(index) for index in range(0, 18, 2)]
    assert {shared_tokens(*pair) for pair in itertools.combinations(openings, 2)} == {32}
    assert shared_tokens(arrivals.request(8), arrivals.request(arrivals.next_turn(8))) == 96


def test_a_user_who_is_refused_at_once_waits_before_the_next_request():
    assert starts(timed_loop(SESSION, 1, 3), seconds_each=0, ok=False) == [0, 1, 2]


def test_a_loop_with_a_duration_and_a_number_of_requests_ends_at_the_earlier():
    workload = Workload(concurrency=1, requests=3, duration="1m")
    assert starts(workload.build()) == [0, 1, 2]
    assert starts(workload.build(), seconds_each=40) == [0, 40]


def test_fresh_prefixes_change_the_words_after_the_system_prompt():
    first, second = with_fresh_prefixes(SESSION, 1)
    assert prompt(second).startswith(prompt(first))
    assert prompt(first).split()[:32] == prompt(SESSION[0]).split()[:32]
    assert prompt(first).split()[32:40] != prompt(SESSION[0]).split()[32:40]


def test_fresh_prefixes_change_the_start_of_recorded_text():
    chat = [Request(0, 1, 1, text=(Message("user", "Rain"),))]
    assert len({prompt(with_fresh_prefixes(chat, number)[0], "run")[:15] for number in range(3)}) == 3
