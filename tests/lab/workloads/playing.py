"""What the tests of workloads look at."""

import heapq

from baton_lab.workloads import Arrivals


def play(requests, seconds_each=lambda index: 1, ok=True):
    """The (start, end) of each request that is sent, on a server that takes `seconds_each(index)`."""
    arrivals = Arrivals(requests)
    spans = {}
    due = [(at + seconds_each(index), at, index) for at, index in arrivals.scheduled()]
    heapq.heapify(due)
    while due:
        assert not arrivals.is_over
        end, start, index = heapq.heappop(due)
        spans[index] = start, end
        following = arrivals.finished(index, end, ok)
        if following:
            heapq.heappush(due, (following[0] + seconds_each(following[1]), *following))
    assert arrivals.is_over
    return [spans[index] for index in sorted(spans)]


def starts(requests, seconds_each=1, ok=True):
    return [start for start, _ in play(requests, lambda index: seconds_each, ok)]


def shapes(requests):
    return [(request.at, request.input_tokens, request.output_tokens, request.after) for request in requests]


def shared_tokens(one, other):
    return 16 * len(set(one.blocks(16)) & set(other.blocks(16)))
