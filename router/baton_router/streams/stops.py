"""Looks for stop strings as vLLM does, in text of which a part came from another engine."""


class StopScanner:
    def __init__(self, stops: list[str], *, keep_stop: bool, sent: str, held: str) -> None:
        """`held` is text that the last engine had generated but kept back, in case it began a stop string."""
        self._stops = stops
        self._keep_stop = keep_stop
        self._reach = max(map(len, stops)) - 1
        self._window = sent + held
        self._sent = len(sent)

    def feed(self, text: str, *, searching: bool, last: bool) -> tuple[str, str | None]:
        """The text that may go out now, and the stop string that ends the reply, if one does."""
        known = len(self._window)
        start = self._sent
        window = self._window + text
        found = []
        for stop in self._stops if searching else ():
            at = window.find(stop, max(known - len(stop) + 1, 0))
            if at >= 0:
                found.append((at + len(stop), at, stop))
        if found:
            end, at, stop = min(found, key=lambda match: match[0])  # of equals, the first in the list
            return window[start : end if self._keep_stop else at], stop
        safe = max(len(window) - self._reach, 0)
        end = len(window) if last or self._keep_stop else max(safe, start)
        forget = min(safe, end)
        self._window = window[forget:]
        self._sent = end - forget
        return window[start:end], None


class StraddleWatch:
    """Finds a stop string that begins in the text before a cut, where the new engine does not look."""

    def __init__(self, stops: list[str], before: str) -> None:
        self._endings = [stop[at:] for stop in stops for at in range(1, len(stop)) if before.endswith(stop[:at])]

    @property
    def may_find_stop(self) -> bool:
        return bool(self._endings)

    def completes_stop(self, text: str) -> bool:
        """Takes the text after the cut, a piece at a time."""
        if any(map(text.startswith, self._endings)):
            return True
        self._endings = [ending[len(text) :] for ending in self._endings if ending.startswith(text)]
        return False
