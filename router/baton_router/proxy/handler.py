"""One request, from admission to its last token. `_serve` is the whole path."""

import time

from baton_core.vllm.request import error_message, lacks_route
from baton_router.endpoints.endpoint import as_rank
from baton_router.endpoints.weights import may_continue
from baton_router.errors import HttpError, as_http_error, route_not_served
from baton_router.proxy.attempt import Attempt
from baton_router.proxy.calls import AttemptError, RejectedError
from baton_router.proxy.context import RequestContext
from baton_router.proxy.decode import DecodeStep
from baton_router.proxy.leases import Leases
from baton_router.proxy.migration import Migration
from baton_router.proxy.prefill import PrefillStep
from baton_router.proxy.queue import RequestQueue, RevisionGoneError
from baton_router.proxy.recovery import Recovery
from baton_router.scheduling import Job, Placement


class RequestHandler:
    def __init__(
        self,
        queue: RequestQueue,
        prefill: PrefillStep,
        decode: DecodeStep,
        recovery: Recovery,
        migration: Migration,
        leases: Leases,
    ) -> None:
        self.attempts: dict[RequestContext, Attempt] = {}  # the present one of each request under way
        self._queue = queue
        self._prefill = prefill
        self._decode = decode
        self._recovery = recovery
        self._migration = migration
        self._leases = leases

    async def handle(self, context: RequestContext) -> None:
        """Give the client its reply, or an error that names the cause. This is cancelled if the client leaves."""
        try:
            await self._serve(context)
        except RejectedError as error:
            self._queue.withdraw(self.attempts[context].job)
            _send_error(context, error)
        except Exception as error:
            _send_error(context, error)
        finally:
            self.attempts.pop(context, None)
            _conclude(context)
        if context.is_committed:
            context.sink.end()

    async def _serve(self, context: RequestContext) -> None:
        attempt = self._admit(context)
        while True:
            self.attempts[context] = attempt
            try:
                placement = await self._schedule(attempt)
                await self._prefill_or_export(attempt, placement)
                await self._decode.send(attempt, placement)
                next_attempt = await self._relay(attempt)
                if not next_attempt:
                    return
                attempt = next_attempt
            except AttemptError as error:
                self._close(attempt, abandoned=False)
                attempt = await self._recovery.after_failure(attempt, error)
            except RevisionGoneError:
                self._close(attempt, abandoned=True)
                attempt = self._recovery.after_revision_gone(attempt)
            except BaseException as error:
                self._close(attempt, abandoned=not isinstance(error, Exception))
                raise

    def _admit(self, context: RequestContext) -> Attempt:
        self._recovery.reject_if_poisonous(context)
        job = Job(
            context.prompt.tokens,
            is_exact=context.prompt.is_exact,
            blocks=context.prompt.blocks,
            max_tokens=context.request.max_tokens,
            priority=context.priority,
            streamed=context.request.streams,
            whole_reason=context.request.whole_reason,
            revision=context.revision,
            pinned=context.pinned,
            session_name=context.session_name,
            prefill_hint=context.prefill_hint,
            tenant=context.tenant,
        )
        return Attempt(context, job)

    async def _schedule(self, attempt: Attempt) -> Placement:
        """Wait in the queue for engines. A migration already has them."""
        placement = attempt.job.placement
        if not placement:
            placement = await self._queue.place(attempt.job)
            _keep_to_one_version(attempt.context, placement)
        record = attempt.context.record
        record.decode = placement.decode.name
        if record.first_token_at is None:
            attempt.context.request.name_reply(as_rank(placement.decode).endpoint.tag)
            record.placed_at = time.monotonic()
            record.prefilled_at = None
            record.fallback = placement.reason
            record.prefill = placement.prefill.name if placement.prefill else None
        return placement

    async def _prefill_or_export(self, attempt: Attempt, placement: Placement) -> None:
        """Get the KV cache ready to pull: on a prefill engine, or in a migration on the engine being left."""
        if not attempt.leaving:
            attempt.lease = await self._prefill.run(attempt, placement)
            return
        attempt.lease = await self._migration.export(attempt)
        self._close(attempt.leaving, abandoned=True)
        attempt.leaving = None

    async def _relay(self, attempt: Attempt) -> Attempt | None:
        """None once the client has the whole reply, or else the attempt to which the reply migrates."""
        while not await self._decode.relay(attempt):
            next_attempt = await self._migration.begin(attempt)
            if next_attempt:
                return next_attempt
        return None

    def _close(self, attempt: Attempt, *, abandoned: bool) -> None:
        """Free whatever an attempt still holds. It is `abandoned` if nothing was wrong with its engine."""
        if attempt.leaving:
            self._close(attempt.leaving, abandoned=True)
            attempt.leaving = None
        call = attempt.call
        if call:
            call.close()
            attempt.call = None
            if attempt.lease and attempt.lease.may_be_unclaimed(call, abandoned=abandoned):
                self._leases.release(attempt.lease, call, attempt.context)
        # A client may hang up as soon as it has read the last event, and its session is still expected back.
        self._queue.finish(attempt.job, ok=attempt.context.relay.end_sent)


def _keep_to_one_version(context: RequestContext, placement: Placement) -> None:
    """Until the client has been sent the reply's headers, it may start again with any weights."""
    weights = as_rank(placement.decode).endpoint.weights_for(context.request.options.model)
    if context.is_committed and not may_continue(context.weights, weights):
        version = context.record.weights_version
        message = f"This reply lost its engine, and no other has the weights that began it (version {version})."
        raise HttpError(502, "weights_version_gone", message)
    context.weights = weights
    context.record.weights_version = weights.version if weights else None


def _send_error(context: RequestContext, error: Exception) -> None:
    record = context.record
    if isinstance(error, RejectedError) and lacks_route(error.status, error.body):
        error = route_not_served(context.request.path, context.requirement)
    if isinstance(error, RejectedError):
        if not context.is_committed:
            record.conclude(error.status)
            context.sink.reply(error.status, error.headers + context.engine_name_headers, error.body)
            return
        error = _as_event(error, reply_has_begun=context.relay.started)
    error = as_http_error(error, record.id)
    record.conclude(error.status, error.code)
    if context.is_committed:
        context.sink.write(context.protocol.error_event(error))
    else:
        context.sink.reply(error.status, error.headers, context.protocol.error_body(error))


def _as_event(refusal: RejectedError, *, reply_has_begun: bool) -> HttpError:
    if reply_has_begun:
        return HttpError(502, "reply_interrupted", f"An engine refused to go on with this reply ({refusal}).")
    return HttpError(refusal.status, "engine_refused", error_message(refusal.body))


def _conclude(context: RequestContext) -> None:
    relay = context.relay
    record = context.record
    relay.on_first_token = None  # it makes a cycle, which would keep a large request until the next garbage collection
    if context.request.streams:
        record.output_tokens = record.output_tokens or relay.tokens
    if relay.end_sent and not record.status:  # a client may hang up as soon as it has read the last event
        record.conclude(200)
