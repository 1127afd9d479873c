"""Finds the last point in a reply from which another engine can carry it on.

Given a prompt that ends inside a character, vLLM repeats the whole prompt in its reply, so the cut goes back to the
last whole character. With stop strings the engine also holds back the end of the text, which the router must recover.
"""

from typing import NamedTuple

from baton_core.vllm.handoff import Continuation
from baton_core.vllm.request import Request
from baton_router.streams.stops import StopScanner
from baton_router.streams.tokenizer import CannotResumeError, Tokenizer, last_ids

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Cut(NamedTuple):
    tokens: int  # of the output, that are kept
    scanner: StopScanner | None  # which takes over the search for stop strings


async def find_cut(request: Request, so_far: Continuation, sent_text: bytearray, tokenizer: Tokenizer) -> Cut:
    context = last_ids(so_far.prompt_ids)
    ids = list(so_far.output_ids)
    kept = len(ids)
    fewest = max(kept - 2 * _LONGEST_CHARACTER, 0)
    text = await tokenizer.detokenize(context + ids)
    while text.endswith(_UNFINISHED) and kept > fewest:
        kept -= 1
        text = await tokenizer.detokenize(context + ids[:kept])
    if text.endswith(_UNFINISHED):
        raise CannotResumeError("its last tokens make no whole character")
    if not request.stops:
        return Cut(kept, scanner=None)

    sent = sent_text.decode()
    known = await tokenizer.detokenize(context) + sent
    held = text.removeprefix(known)
    keep_stop = bool(request.options.include_stop_str_in_output)
    most_held = 0 if keep_stop else max(map(len, request.stops)) - 1
    # More than the engine holds back means a special token, which /detokenize shows and a reply does not.
    if not text.startswith(known) or len(held) > most_held:
        raise CannotResumeError("the text that its engine held back is unknown")
    return Cut(kept, StopScanner(request.stops, keep_stop=keep_stop, sent=sent, held=held))
