"""Finds the last point in a reply from which another engine can carry it on.

Given a prompt that ends inside a character, vLLM repeats the whole prompt in its reply, so the cut goes back to the
last whole character. With stop strings the engine also holds back the end of the text, which the router must recover.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from baton_core.vllm.handoff import Continuation
from baton_core.vllm.request import Request
from baton_router.streams.stops import StopScanner

_CONTEXT_TOKENS = 8  # how a token reads can depend on those just before it
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens

Detokenize = Callable[[Sequence[int]], Awaitable[str | None]]


class Cut(NamedTuple):
    tokens: int  # of the output, that are kept
    scanner: StopScanner | None  # which takes over the search for stop strings


async def find_cut(request: Request, so_far: Continuation, sent_text: bytearray, detokenize: Detokenize) -> Cut | None:
    """None if there is no such point."""
    last_prompt_ids = so_far.prompt_ids[1:-1].rsplit(b",", _CONTEXT_TOKENS)[-_CONTEXT_TOKENS:]
    context = [int(token) for token in last_prompt_ids]
    ids = list(so_far.output_ids)
    kept = len(ids)
    fewest = max(kept - 2 * _LONGEST_CHARACTER, 0)
    text = await detokenize(context + ids)
    while text and text.endswith(_UNFINISHED) and kept > fewest:
        kept -= 1
        text = await detokenize(context + ids[:kept])
    if text is None or text.endswith(_UNFINISHED):
        return None
    if not request.stops:
        return Cut(kept, scanner=None)

    context_text = await detokenize(context)
    sent = sent_text.decode()
    if context_text is None or not text.startswith(context_text + sent):
        return None
    held = text.removeprefix(context_text + sent)
    keep_stop = bool(request.options.include_stop_str_in_output)
    most_held = 0 if keep_stop else max(map(len, request.stops)) - 1
    # More than the engine holds back means a special token, which /detokenize shows and a reply does not.
    if len(held) > most_held:
        return None
    return Cut(kept, StopScanner(request.stops, keep_stop=keep_stop, sent=sent, held=held))
