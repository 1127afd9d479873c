"""Request bodies that have a `Content-Encoding`."""

import asyncio
import zlib

from baton_router.errors import HttpError
from baton_router.http.parser import IncomingRequest, body_size_error

_GZIP = (b"gzip", b"x-gzip")
_GZIP_FRAMING = 16 + zlib.MAX_WBITS
_SLICE_BYTES = 256 * 1024  # in and out, which takes about a millisecond
_MAX_MEMBERS = 100  # a gzip file may be several, one after another


class _UnknownEncodingError(HttpError):
    def __init__(self) -> None:
        super().__init__(415, "unsupported_encoding", "The only Content-Encoding that the router takes is gzip.")

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        return [*super().headers, (b"accept-encoding", b"gzip")]


async def decoded_body(request: IncomingRequest) -> bytearray:
    """The limits on a body's size hold for what it becomes."""
    body = request.take_body()
    encoding = request.headers.get(b"content-encoding", b"").lower()
    if encoding in (b"", b"identity") or not body:
        return body
    if encoding not in _GZIP:
        raise _UnknownEncodingError
    unpacked = bytearray()
    rest = memoryview(body)
    for _ in range(_MAX_MEMBERS):
        rest = await _unpack_member(rest, unpacked, request)
        if not rest:
            return unpacked
    raise _not_gzip(f"it has more than {_MAX_MEMBERS} members")


async def _unpack_member(packed: memoryview, unpacked: bytearray, request: IncomingRequest) -> memoryview:
    """Works a slice at a time, so that streams keep flowing. Gives what follows the member."""
    packed_bytes = len(packed)
    member = zlib.decompressobj(_GZIP_FRAMING)
    while not member.eof:
        piece = packed[:_SLICE_BYTES]
        try:
            output = member.decompress(piece, _SLICE_BYTES)
        except zlib.error as error:
            raise _not_gzip(str(error)) from None
        if not (piece or output or member.eof):
            raise _not_gzip("it is cut short")
        unread = member.unused_data if member.eof else member.unconsumed_tail
        packed = packed[len(piece) - len(unread) :]
        unpacked += output
        refusal = body_size_error(len(unpacked)) or request.hold(packed_bytes + len(unpacked))
        if refusal:
            raise refusal
        await asyncio.sleep(0)
    return packed


def _not_gzip(cause: str) -> HttpError:
    return HttpError(400, "invalid_request", f"Content-Encoding is gzip, but the body cannot be unpacked: {cause}.")
