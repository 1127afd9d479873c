import json

from baton_router.proxy.prompts import describe
from baton_router.routes.completions import CompletionRequest


def described(prompt, **style):
    return describe(CompletionRequest.parse(json.dumps({"prompt": prompt}, **style).encode()))


def test_token_ids_are_counted_exactly_and_hash_the_same_however_they_are_spaced():
    ids = list(range(5000))
    assert described(ids) == described(ids, separators=(",", ":")) == described(ids, indent="\t")
    assert described(ids).tokens == 5000


def test_a_longer_list_of_token_ids_has_the_blocks_of_its_start_and_no_others():
    start, longer, other = (described(ids).blocks for ids in ([*range(3000)], [*range(5000)], [*range(1, 5000)]))
    assert len(start) > 5
    assert longer[: len(start)] == start
    assert not set(other) & set(longer)
