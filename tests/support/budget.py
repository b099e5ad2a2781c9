"""A plugin that counts the programs which the tests need, and holds them to a budget.

A program counts whether it is compiled or loaded, so a warm cache hides nothing. Those of
subprocesses are not counted, though their time is.
"""

import collections

import jax
import pytest

from ppl_bandits.tracing import compiling

PROGRAMS = 5600
"""For all of `make test` on two workers. Each further worker repeats some programs."""
_MORE_FOR_A_WORKER = 0.08
_SHOWN = 8

_compiled = []  # by XLA, the tests' own programs too
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compiled.append(1)
)


def so_far():
    """Return how many programs this process has compiled or loaded."""
    return len(_compiled) + compiling.counts["loaded"]


class Budget:
    def __init__(self, config):
        self.workers = len(getattr(config.option, "tx", None) or [])
        self.enforced = not config.getoption("verify")
        self.programs = collections.Counter()
        self.seconds = collections.Counter()
        self.counted = 0

    @property
    def allowed(self):
        return round(PROGRAMS * (1 + _MORE_FOR_A_WORKER * max(self.workers - 2, 0)))

    @property
    def overspent(self):
        return self.enforced and self.programs.total() > self.allowed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        """In a worker: put the count on the report, which is sent to the main process."""
        report = yield
        now = so_far()
        report.programs = now - self.counted
        self.counted = now
        return report

    def pytest_runtest_logreport(self, report):
        file = report.nodeid.partition("::")[0]
        self.programs[file] += getattr(report, "programs", 0)
        self.seconds[file] += report.duration

    def pytest_sessionfinish(self, session):
        if self.overspent and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        limit = f" of a budget of {self.allowed:,}" if self.enforced else ""
        terminalreporter.section(f"{self.programs.total():,} programs{limit}")
        for file, count in self.programs.most_common(_SHOWN):
            terminalreporter.line(f"{count:6} programs {self.seconds[file]:5.0f} s  {file}")
        if self.overspent:
            terminalreporter.line(
                "The tests are over their budget. Share models and shapes, or mark a long sweep "
                "with pytest.mark.verify.",
                red=True,
            )
