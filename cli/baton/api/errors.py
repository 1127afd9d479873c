"""How a request to a pool can fail."""

from baton_core.errors import BatonError


class RequestError(BatonError):
    """A request failed. `status` is the HTTP status, if the pool gave one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RequestTimeoutError(RequestError):
    """A request did not finish within the pool's `timeout`, and was aborted."""


class UnreachableError(RequestError):
    """Nothing accepts connections at the pool's address."""
