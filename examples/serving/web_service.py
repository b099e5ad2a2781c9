"""A web service in which several workers serve one banner experiment.

    python -m examples.serving.web_service
    curl -X POST localhost:8000/visitors/v1/banner
    curl -X POST localhost:8000/visitors/v1/click
    curl localhost:8000/summary

A visitor always gets the same banner. One who has not clicked within the window counts as a 0.
"""

import argparse
import contextlib
import os
import pathlib
import time
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import ppl_bandits as pb

BANNERS = ["red", "green", "blue"]
POLICY = pb.Thompson(pb.models.bernoulli, floor=0.02)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, pb.Agent]]:
    """Give each worker an agent of its own, which creates the experiment or joins it."""
    store, window = os.environ["BANNER_STORE"], os.environ["BANNER_WINDOW"]
    options = {"window": window, "sticky": True, "learning": "background"}
    with pb.Agent(POLICY, BANNERS, store=store, name="banner", **options) as agent:
        yield {"agent": agent}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(ValueError)
def refused(request: Request, error: ValueError) -> JSONResponse:
    """Tell the caller what was wrong with the request."""
    return JSONResponse({"error": str(error)}, 422)


@app.exception_handler(pb.StoreError)
def unavailable(request: Request, error: pb.StoreError) -> JSONResponse:
    """Ask the caller to try again, which is always safe."""
    return JSONResponse({"error": "The store is unavailable."}, 503, {"Retry-After": "1"})


@app.post("/visitors/{visitor}/banner")
def banner(visitor: str, request: Request) -> dict[str, Any]:
    """Choose the visitor's banner."""
    decision = request.state.agent.choose(id=visitor, time=time.time())
    return {"banner": decision.arm, "propensity": decision.propensity, "worker": os.getpid()}


@app.post("/visitors/{visitor}/click", status_code=204)
def click(visitor: str, request: Request) -> None:
    """Report the visitor's click."""
    request.state.agent.observe(visitor, 1, time=time.time())


@app.get("/summary")
def summary(request: Request) -> dict[str, Any]:
    """Return each banner's figures, and any doubts about them."""
    agent = request.state.agent
    agent.update(time.time())
    return {"banners": agent.summary().to_dict("index"), "problems": agent.health.problems}


def main() -> None:
    """Start the workers."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", default="output/banner.db", help="a path or a PostgreSQL URL")
    parser.add_argument("--window", default="10min")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    if "://" not in options.store:
        pathlib.Path(options.store).parent.mkdir(parents=True, exist_ok=True)
    os.environ.update(BANNER_STORE=options.store, BANNER_WINDOW=options.window)
    # A worker takes some seconds to import JAX, which uvicorn would take for a hang.
    uvicorn.run(
        "web_service:app",
        app_dir=str(pathlib.Path(__file__).parent),
        port=options.port,
        workers=options.workers,
        timeout_worker_healthcheck=120,
    )


if __name__ == "__main__":
    main()
