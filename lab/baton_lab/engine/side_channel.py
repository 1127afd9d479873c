"""Stands in for NIXL: one engine claims another's lease over TCP.

No KV cache is sent. The source instead checks what vLLM takes on trust, that the lease is alive and holds the very
prompt of the engine that pulls it (docs/vllm.md, section 1). A handshake is lines of JSON:

    puller: {"params": ..., "revision": ..., "prompt": a digest, or null to release the lease unread}
    source: {"port": its HTTP port}, or {"failure": why}, or {"misuse": which rule}
    puller: a dot now and then while it runs, each of which renews the lease, and a newline once the transfer has ended
"""

import asyncio
import contextlib
import math
import secrets
import uuid
from dataclasses import dataclass

import msgspec

from baton_lab.engine.ports import Port, stop_listening
from baton_lab.engine.rank import Rank
from baton_lab.engine.requests import Json
from baton_lab.engine.sequence import Sequence
from baton_lab.engine.settings import Faults, Settings

HANDSHAKE_SECONDS = 5.0
_LONGEST_LINE_BYTES = 1 << 24
_HEARTBEAT = b"."  # with no newline, which an engine of the first release would take for the end of the transfer
_GREETING = b"\xff" + bytes(8) + b"\x7f"  # ZeroMQ's, by which `baton doctor` knows a side channel


class TransferError(Exception):
    """The KV cache did not arrive, through nobody's mistake."""


class MisuseError(Exception):
    """The caller broke a rule of the handoff. vLLM would crash, or answer with wrong text."""


@dataclass
class _Lease:
    sequence: Sequence
    digest: int
    params: Json


class SideChannel:
    """The end that holds one rank's leases."""

    def __init__(self, rank: Rank, index: int, port: Port, settings: Settings, faults: Faults) -> None:
        self.answering = asyncio.Event()
        self.answering.set()
        self._rank = rank
        self._port = port
        self._http_port = 0
        self._settings = settings
        self._faults = faults
        self._engine_id = f"{uuid.uuid4()}_dp{index}" if settings.ranks > 1 else str(uuid.uuid4())
        self._leases: dict[str, _Lease] = {}
        self._listener: asyncio.Server | None = None
        self._handshakes: set[asyncio.Task[None]] = set()

    async def open(self, http_port: int) -> None:
        self._http_port = http_port
        self._port.reserve()
        self._listener = await asyncio.start_server(
            self._accept, self._port.host, self._port.number, limit=_LONGEST_LINE_BYTES
        )

    async def close(self) -> None:
        listener = self._listener
        self._listener = None
        if listener:
            await stop_listening(listener)
        for handshake in self._handshakes:
            handshake.cancel()
        await asyncio.gather(*self._handshakes, return_exceptions=True)

    def lease(self, sequence: Sequence, digest: int, reply_id: str) -> Json:
        """The `kv_transfer_params` with which to claim a finished prefill step."""
        blocks = math.ceil(sequence.prompt_tokens / self._settings.block_tokens)
        params: Json = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, blocks + 1))],
            "remote_engine_id": self._engine_id,
            "remote_request_id": f"{reply_id}-{secrets.token_hex(4)}",
            "remote_host": self._port.host,
            "remote_port": self._port.number,
            "tp_size": self._settings.workers,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": sequence.prompt_tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": sequence.cached_tokens,
        }
        self._leases[params["remote_request_id"]] = _Lease(sequence, digest, params)
        return params

    def forget(self, params: Json) -> None:
        self._leases.pop(params["remote_request_id"], None)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        handshake = asyncio.create_task(self._handshake(reader, writer))
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)
        handshake.add_done_callback(lambda _: writer.close())

    async def _handshake(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, msgspec.DecodeError):
            await self.answering.wait()
            writer.write(_GREETING)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                claim = msgspec.json.decode(await reader.readline())
            answer = self._check(claim) or {"port": self._http_port}
            lease = self._leases.get(claim["params"]["remote_request_id"])
            writer.write(msgspec.json.encode(answer) + b"\n")
            if not lease or "port" not in answer:
                return
            if claim["prompt"] is None or await self._transfer(lease, reader):
                self.forget(lease.params)
                self._rank.remove(lease.sequence)

    def _check(self, claim: Json) -> Json | None:
        """Why the claim is refused, if it is."""
        params = claim["params"]
        reading = claim["prompt"] is not None
        if params["remote_engine_id"] != self._engine_id:
            return {"failure": "the engine that held the lease has restarted"}
        if claim["revision"] != self._settings.revision:
            return {"misuse": "rule 6: the two engines are of different revisions"}
        self._rank.step()
        lease = self._leases.get(params["remote_request_id"])
        if lease is None:
            self._rank.metrics.late_notifications += 1
            return {"misuse": "rule 2: the lease has expired or has been used"}
        if reading and not lease.params.items() <= params.items():
            return {"misuse": "rule 5: kv_transfer_params were changed on their way"}
        if reading and claim["prompt"] != lease.digest:
            return {
                "misuse": "rules 1, 5 and 8: the blocks hold another prompt, adapter or cache_salt, or other weights"
            }
        if reading and self._faults.transfers:
            return {"failure": "transfers are switched off"}
        return None

    async def _transfer(self, lease: _Lease, reader: asyncio.StreamReader) -> bool:
        """Whether the puller gave notice. If it dies instead, the lease is left to expire."""
        byte = _HEARTBEAT
        while byte == _HEARTBEAT:
            self._rank.model.renew(lease.sequence, self._rank.now, self._settings.lease_seconds * 2 / 3)
            byte = await reader.read(1)
        return bool(byte)


class Claim:
    """The end that pulls."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, params: Json, digest: int | None, revision: str, faults: Faults) -> "Claim":
        """Claim a lease in order to read it, or with no digest, to release it."""
        needed = ("remote_engine_id", "remote_request_id", "remote_host", "remote_port")
        if not all(params.get(name) for name in needed):
            raise MisuseError("rule 5: kv_transfer_params are incomplete")
        claim = {"params": params, "revision": revision, "prompt": digest}
        with contextlib.ExitStack() as on_error:
            try:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    reader, writer = await asyncio.open_connection(str(params["remote_host"]), params["remote_port"])
                    on_error.callback(writer.close)
                    writer.write(msgspec.json.encode(claim) + b"\n")
                    line = await reader.readline()
                    answer = msgspec.json.decode(line.removeprefix(_GREETING))
            except (OSError, msgspec.DecodeError) as error:
                raise TransferError(f"the side channel did not answer ({type(error).__name__})") from None
            if "misuse" in answer:
                raise MisuseError(answer["misuse"])
            if "failure" in answer or faults.transfers or answer["port"] in faults.transfers_from:
                raise TransferError(answer.get("failure", "transfers are switched off"))
            on_error.pop_all()
        return cls(reader, writer)

    @property
    def broken(self) -> bool:
        return self._reader.at_eof() or self._reader.exception() is not None

    def keep_renewing(self, rank: Rank, lease_seconds: float) -> None:
        """Until it is closed. As in vLLM, an engine that has stalled or sleeps sends no heartbeats."""
        if self._writer.is_closing():
            return
        if not rank.stopped:
            self._writer.write(_HEARTBEAT)
        asyncio.get_running_loop().call_later(lease_seconds / 6, self.keep_renewing, rank, lease_seconds)

    def close(self, *, notify: bool) -> None:
        if notify and not self._writer.is_closing():
            self._writer.write(b"\n")
        self._writer.close()
