"""Prometheus metrics.

Each worker counts in files of the run's folder, which any of them adds up. What the store knows,
such as the open decisions, is read from there at each scrape, and so is the same from every worker.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

import ppl_bandits as pb
from ppl_bandits.service.arms import Name
from ppl_bandits.service.http import clock

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MOST_AT_ZERO = 100  # arms whose series start before their first decision
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

_decisions = Counter(
    "ppl_bandits_decisions",
    "Arms served, with each arm of a slate and each return of a sticky visitor.",
    ["experiment", "arm"],
    registry=None,
)
_rewards = Counter(
    "ppl_bandits_rewards", "Rewards acknowledged, with repeats.", ["experiment"], registry=None
)
_latency = Histogram(
    "ppl_bandits_request_duration_seconds",
    "From the arrival of a request to its answer.",
    ["route", "status"],
    buckets=_SECONDS,
    registry=None,
)


def _age(status: "pb.Status") -> float | None:
    if status.updated is None:
        return None
    return max((clock.now() - status.updated).total_seconds(), 0)


_GAUGES: dict[str, tuple[str, Callable[["pb.Status"], float | None]]] = {
    "open_decisions": (
        "Decisions that await a reward or the end of a window.",
        lambda x: x.pending,
    ),
    "unlearnt_decisions": ("Closed decisions that are yet to be learnt.", lambda x: x.unlearnt),
    "late_rewards": ("Rewards so far that came after their window.", lambda x: x.late),
    "posterior_age_seconds": ("Time since the posterior was last updated.", _age),
    "paused": ("1 while one arm is served to all.", lambda x: x.paused is not None),
}


class Counts:
    """Those of one experiment."""

    def __init__(self, name: str, arms: list[Name]) -> None:
        self._of_arm = functools.cache(lambda arm: _decisions.labels(name, arm))
        self._rewards = _rewards.labels(name)
        for arm in arms[:_MOST_AT_ZERO]:
            self._of_arm(arm)

    def add_decisions(self, arms: Iterable[Name]) -> None:
        """Count arms that have been served."""
        for arm, count in collections.Counter(arms).items():
            self._of_arm(arm).inc(count)

    def add_rewards(self, count: int) -> None:
        """Count rewards that have been stored."""
        self._rewards.inc(count)


@functools.cache
def latency(route: str, status: int) -> Histogram:
    """Return where to note the seconds that such requests take."""
    return _latency.labels(route, status)


class _Statuses(Collector):
    def __init__(self, statuses: Mapping[str, "pb.Status | None"], serving: set[str]) -> None:
        self._statuses = statuses
        self._serving = serving

    def _gauge(self, name: str, text: str, values: Mapping[str, float | None]) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(f"ppl_bandits_{name}", text, labels=["experiment"])
        for experiment, value in values.items():
            if value is not None:
                gauge.add_metric([experiment], value)
        return gauge

    def collect(self) -> Iterator[GaugeMetricFamily]:
        statuses = self._statuses.items()
        healthy = {name: bool(x and x.ok and name in self._serving) for name, x in statuses}
        yield self._gauge("healthy", "0 if there is a problem, or calls get a 503.", healthy)
        known = {name: status for name, status in statuses if status is not None}
        for gauge, (text, read) in _GAUGES.items():
            yield self._gauge(gauge, text, {name: read(x) for name, x in known.items()})


def page(statuses: Mapping[str, "pb.Status | None"], serving: set[str]) -> bytes:
    """Return all the metrics, given the statuses that could be read, and who is serving."""
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    registry.register(_Statuses(statuses, serving))
    return generate_latest(registry)
