"""The `RequestHandler` of a server with several workers: it picks one for each request."""

import re

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ccformer.common.errors import OverloadedError
from ccformer.service.api.request_context import HttpResponse, RequestContext
from ccformer.service.api.route_table import Placement, Queue, Route
from ccformer.service.server.supervisor import Supervisor, WorkerProcess
from ccformer.service.server.worker import ForwardedResponse

# A hint, not a parser: a wrong match costs a cache miss. The second form is a /v2 JSON tensor.
_USER_ID = re.compile(rb'"user_id"\s*(?::|,[^{}]{0,100}"data"\s*:\s*\[)\s*"?([^",}\]]{1,512})')
_MAX_GROUPED_WRITES = 64
_NO_WORKER_MESSAGE = "No worker process is ready; retry after 1 s"


class LoadBalancer:
    """Balances requests, not connections, so that a few keep-alive connections use every worker.

    A ranking goes to the worker that caches its user's history, unless that worker is far busier
    than another. Any other ranking goes to the worker with the fewest pending requests.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._rotation = 0

    def check_capacity(self, route: Route) -> None:
        """Each worker's scheduler does its own admission control."""

    async def handle_request(self, call: RequestContext) -> HttpResponse:
        if call.route.queue is not Queue.RANK:
            return await self._handle_other_request(call)
        worker = self._select_ranking_worker(_get_user_key(call))
        result: ForwardedResponse = await worker.call_method("handle_request", *_pack_request(call))
        status, headers, body, call.model, call.version, cache_entry_count = result
        while len(worker.cached_users) > cache_entry_count + len(worker.pending_calls):
            worker.cached_users.popitem(last=False)
        return HttpResponse(status, headers, body)

    def _select_ranking_worker(self, user_key: int | None) -> WorkerProcess:
        worker = self._select_least_loaded_worker()
        if user_key is not None:
            for candidate in self._supervisor.ready_workers:
                if user_key in candidate.cached_users:
                    del candidate.cached_users[user_key]
                    # A miss costs about one more request, so a short wait is cheaper.
                    if len(candidate.pending_calls) <= 2 + 1.5 * len(worker.pending_calls):
                        worker = candidate
                    break
            worker.cached_users[user_key] = None
        return worker

    def _select_least_loaded_worker(self) -> WorkerProcess:
        """Ties go round robin, which spreads users over every worker's cache."""
        if not (workers := self._supervisor.ready_workers):
            raise OverloadedError(_NO_WORKER_MESSAGE)
        pending_counts = [len(worker.pending_calls) for worker in workers]
        self._rotation = (self._rotation + 1) % len(workers)
        index = (pending_counts * 2).index(min(pending_counts), self._rotation)
        return workers[index % len(workers)]

    async def _handle_other_request(self, call: RequestContext) -> HttpResponse:
        placement = call.route.placement
        if placement is Placement.SUPERVISOR:
            return HttpResponse(200, [(b"content-type", b"application/json")], b'{"status":"ok"}')
        if placement is Placement.ALL_METRICS:
            text = generate_latest(await self._supervisor.collect_metrics())
            return HttpResponse(200, [(b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode())], text)
        if placement is Placement.LAST_TO_LOAD:
            return await self._query_last_worker_to_load(call)
        worker, is_write = self._select_worker(call.route), call.method != "GET"
        worker.pending_write_count += is_write
        try:
            response = HttpResponse(
                *(await worker.call_method("handle_request", *_pack_request(call)))[:3]
            )
        finally:
            worker.pending_write_count -= is_write
        if placement is Placement.EVICT_EVERYWHERE and response.status < 300:
            await self._supervisor.broadcast_call("evict_erased_users")
        return response

    async def _query_last_worker_to_load(self, call: RequestContext) -> HttpResponse:
        """Return the response of a worker that has yet to load a promoted version, if any."""
        results = await self._supervisor.broadcast_call("handle_request", *_pack_request(call))
        if not results:
            raise OverloadedError(_NO_WORKER_MESSAGE)
        # This comes second, so that a worker that is still loading has responded with the old one.
        is_pending = await self._supervisor.broadcast_call("has_pending_version")
        worker = max(results, key=lambda worker: bool(is_pending.get(worker)))
        return HttpResponse(*results[worker][:3])

    def _select_worker(self, route: Route) -> WorkerProcess:
        for worker in self._supervisor.ready_workers:
            if route.placement is Placement.PRIMARY:
                return worker
            # Concurrent writes in one process share a commit. In two, they contend for a lock.
            if route.queue is Queue.STORE and 0 < worker.pending_write_count < _MAX_GROUPED_WRITES:
                return worker
        return self._select_least_loaded_worker()


def _pack_request(call: RequestContext) -> tuple[object, ...]:
    """The arguments of `WorkerService.handle_request`."""
    return (
        call.request_id,
        call.start_time,
        call.method,
        call.path,
        call.query,
        call.headers,
        call.body,
    )


def _get_user_key(call: RequestContext) -> int | None:
    """A process-local hash, so that no user ID is retained here after an erasure."""
    if user_id := call.headers.get(b"x-user-id"):
        return hash(user_id)
    match = _USER_ID.match(call.body, max(0, call.body.find(b'"user_id"')))
    return hash(match[1]) if match and match[1] != b"null" else None
