"""Turns an agent's closed decisions into a `Log`.

The decisions are read first, under no lock. A snapshot that is taken afterwards knows all their
arms, levels and types, since those only ever grow.
"""

from ppl_bandits.agent.reports.log_parts import Reading
from ppl_bandits.agent.reports.log_table import Legend, as_log
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.logs.log import Log


def read_decisions(store: DecisionStore) -> Reading:
    """Return what the log needs of the decisions as they are at one moment."""
    if not store.settings.keep_log:
        raise ValueError("This agent keeps no log. Create it with keep_log=True.")
    reading = Reading()
    store.read_all(reading.read)
    return reading


def log_of(reading: Reading, store: DecisionStore, site: str | None) -> Log:
    """Return the closed decisions, in the order in which they were made. It uses up the reading."""
    snapshot = store.snapshot
    setup = snapshot.setup
    program = snapshot.program
    legend = Legend(
        names=setup.arms.names,
        features=setup.arms.features,
        categories=store.vocabulary.with_closed(setup),
        columns=setup.columns,
        layout=None if program is None else program.layout,
        whole_slates=bool(program and program.layout.slate_size),
        default_reward=b"" if program is None else default_reward(program, store.settings),
        has_holdout=bool(store.settings.holdout),
        dated=bool(store.clock.dated),
    )
    return as_log(reading, legend, site)
