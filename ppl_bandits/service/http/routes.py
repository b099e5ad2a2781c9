"""What each route does with a request that has been let in."""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

import ppl_bandits as pb
from ppl_bandits.service.http import bodies, clock, metrics, openapi
from ppl_bandits.service.http.batches import Choice, Decided, Rewards
from ppl_bandits.service.http.desk import Desk
from ppl_bandits.service.http.refusals import Refusal

MOST_WAITING = 1024
"""Requests for one experiment in one worker."""
_BODY_WITHIN = 10  # seconds
_STATUS_WITHIN = 3  # so that a scrape is answered while a store is silent


class Routes:
    """Each method returns the content of a 200, or raises."""

    def __init__(self, desks: Mapping[str, Desk]) -> None:
        self._desks = desks

    @contextlib.contextmanager
    def _desk(self, request: Request) -> Iterator[Desk]:
        """Find a request's experiment, and keep its place among those that wait there."""
        name = request.path_params["name"]
        if (desk := self._desks.get(name)) is None:
            message = f"There is no experiment {name!r}. The service has {list(self._desks)}."
            raise Refusal(404, message, "FLAG_NOT_FOUND")
        if desk.waiting >= MOST_WAITING:
            raise Refusal(429, f"{MOST_WAITING:,} requests are waiting already. Try again later.")
        desk.waiting += 1
        try:
            yield desk
        finally:
            desk.waiting -= 1

    async def choose(self, request: Request) -> object:
        """Make a decision."""
        with self._desk(request) as desk:
            body = bodies.checked(bodies.CHOOSE, await _content(request))
            context = None if body.context == {} else body.context
            decided: Decided = await desk.calls.ask(
                Choice(clock.now(), context, body.eligible, body.id, body.size)
            )
        return {"id": decided.id, "arm": decided.arm, "propensity": decided.propensity}

    async def observe(self, request: Request) -> object:
        """Take a reward, or a list of them."""
        with self._desk(request) as desk:
            content = await _content(request)
            if isinstance(content, list):
                reports = bodies.checked(bodies.OBSERVE_MANY, content)
            else:
                reports = [bodies.checked(bodies.OBSERVE, content)]
            arrived = clock.now()
            times = [clock.not_after(report.time, arrived) for report in reports]
            count = await desk.calls.ask(Rewards(arrived, reports, times)) if reports else 0
        return {"observed": count}

    async def summary(self, request: Request) -> object:
        """Tell how an experiment stands."""
        with self._desk(request) as desk:
            return await desk.summaries.ask(request.query_params.get("baseline"))

    async def evaluate(self, request: Request) -> object:
        """Make a decision as OpenFeature's evaluation of a flag."""
        with self._desk(request) as desk:
            content = await _content(request)
            code = "INVALID_CONTEXT" if isinstance(content, dict) else "PARSE_ERROR"
            context = bodies.checked(bodies.EVALUATE, content, code).context or {}
            id = _visitor(context) if desk.is_sticky else None
            context.pop("targetingKey", None)
            choice = Choice(clock.now(), context, id=id, is_flag=True)
            decided: Decided = await desk.calls.ask(choice)
        metadata = {"id": decided.id}
        if not math.isnan(decided.propensity):  # metadata cannot hold a null
            metadata["propensity"] = decided.propensity
        return {
            "key": desk.name,
            "value": decided.arm,
            "variant": str(decided.arm),
            "reason": "STATIC" if decided.is_paused else "SPLIT",
            "metadata": metadata,
        }

    async def evaluate_all(self, request: Request) -> object:
        """Refuse OpenFeature's bulk evaluation."""
        raise Refusal(
            404,
            "Bulk evaluation is not offered, since it would open decisions that nobody sees. Use "
            "a server-side provider, which evaluates one flag at a time.",
        )

    async def healthz(self, request: Request) -> object:
        """Tell anyone whether this worker can serve. A doubtful posterior still can."""
        if not any(desk.is_up for desk in self._desks.values()):
            raise Refusal(503, "No experiment can be served just now.")
        return {"status": "ready"}

    async def metrics(self, request: Request) -> object:
        """Return the metrics of all the workers."""
        found = await asyncio.gather(*map(_status, self._desks.values()))
        statuses = dict(zip(self._desks, found, strict=True))
        serving = {name for name, desk in self._desks.items() if desk.is_serving}
        page = await asyncio.to_thread(metrics.page, statuses, serving)
        return Response(page, media_type=metrics.CONTENT_TYPE)

    async def openapi(self, request: Request) -> object:
        """Describe the routes."""
        return openapi.description(list(self._desks))


async def _content(request: Request) -> object:
    """Read a body's JSON, and no more of the body than the limit."""
    chunks = []
    size = 0
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(_BODY_WITHIN):
            async for chunk in request.stream():
                size += len(chunk)
                _check_size(size)
                chunks.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The whole body did not come within {_BODY_WITHIN} seconds.") from None
    return bodies.parsed(b"".join(chunks))


def _check_size(size: int) -> None:
    if size > bodies.MOST_BYTES:
        raise Refusal(413, f"The body has over {bodies.MOST_BYTES:,} bytes. Send less at a time.")


def _visitor(context: dict[str, Any]) -> str | int:
    if context.get("targetingKey") in (None, ""):
        message = "The experiment is sticky, so the context needs a targetingKey."
        raise Refusal(400, message, "TARGETING_KEY_MISSING")
    return bodies.checked(bodies.VISITOR, context, "INVALID_CONTEXT").key


async def _status(desk: Desk) -> "pb.Status | None":
    with contextlib.suppress(Refusal, TimeoutError):
        status: pb.Status = await asyncio.wait_for(desk.statuses.ask(None), _STATUS_WITHIN)
        return status
    return None
