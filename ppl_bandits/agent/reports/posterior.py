"""An agent's snapshot as a `Posterior`, and the check of its model."""

import contextlib
import copy
import dataclasses
import functools
import secrets
from collections.abc import Hashable, Mapping

import numpy as np

from ppl_bandits.agent.state.preparing import level_counts_of
from ppl_bandits.agent.state.program import Narrow, Program
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.checking.report import ModelCheck, Names, report
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.fitting.stream import Stream
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.inference.narrowed import Narrowed
from ppl_bandits.modeling.derived.placing import placement_of
from ppl_bandits.modeling.read import function_of, read_like
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.numerics import random
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import LevelCounts, Problem

_TRANSFORMED = "bernoulli_trial and predictor show the model something other than the rewards"


def whole_posterior(
    store: DecisionStore, snapshot: Snapshot, problems: list[Problem], stream: Stream | None = None
) -> Posterior:
    """Return the posterior, with any spare places; later updates leave it as it is.

    All of an agent's posteriors share its `stream`, so each goes on where the last one stopped.
    """
    learner = snapshot.bound.learner("A posterior")
    state = snapshot.serving.posterior
    rows = learner.inference._rows(state)
    setup = snapshot.setup
    key = random.fold_in(random.key_from_seed(store.settings.seed), -1)
    fitted = Fitted(learner.model, learner.inference, state, rows, problems, key, True)
    names = setup.arms.names
    arms = list(names) if len(set(names)) == len(names) else None
    monitor = copy.copy(snapshot.totalled().totals.monitor)
    discounting = snapshot.discount, store.counters.decisions
    # The workers of a store have one seed, and do not count each other's draws.
    source = secrets.randbits(64) if store.shared else store.settings.seed
    return Posterior(
        fitted,
        arms=arms,
        categories=store.vocabulary.with_closed(setup),
        features=setup.arms.features,
        monitor=monitor,
        discounting=discounting,
        stream=stream,
        source=(source, snapshot.updates),
    )


def without_spare_places(whole: Posterior, snapshot: Snapshot, store: DecisionStore) -> Posterior:
    """Return a snapshot's posterior for the arms and the levels that there are."""
    fitted = whole._fitted
    sizes = store.vocabulary.sizes(snapshot.setup)
    model, runs = real_model(snapshot, sizes)
    if model is fitted.model and not sizes:
        return whole
    narrow = copy.copy(whole)
    # Decisions may have brought levels since the posterior was made.
    narrow._categories = store.vocabulary.with_closed(snapshot.setup)
    if model is not fitted.model:
        method = Narrowed(fitted.inference, fitted.model, tuple(runs.items()))
        narrow._fitted = dataclasses.replace(fitted, model=model, inference=method)
    return narrow


def real_model(snapshot: Snapshot, sizes: Mapping[Hashable, int]) -> Narrow:
    """Return a snapshot's model without spare places, given the sizes of its open columns."""
    program = snapshot.bound
    setup = snapshot.setup
    wide = program.learner("A posterior").model
    count = len(setup.arms.names) if wide.num_arms else None
    real = {column: int(np.clip(sizes[column], 1, n)) for column, n in setup.capacities.items()}
    if "categories" not in parameters(function_of(wide)):
        real = dict(setup.capacities)
    if count == wide.num_arms and real == setup.capacities:
        return Narrow(wide, {})
    known_sizes, narrow = program.memo.narrow or (None, None)
    if narrow is None or known_sizes != (count, real):
        narrow = _narrowed(program, count, level_counts_of(setup._replace(capacities=real)))
        program.memo.narrow = (count, real), narrow
    return narrow


def _narrowed(program: Program, num_arms: int | None, levels: LevelCounts) -> Narrow:
    learner = program.learner("A posterior")
    wide = learner.model
    example = learner.plan(program.task).example
    read = functools.partial(read_like, wide, function_of(wide), example)
    if levels != program.task._level_counts:
        # With a single level a model may be degenerate, and then its places stay.
        with contextlib.suppress(ValueError):
            placement = placement_of(read(level_counts=levels), wide, example)
            if placement.harmless:
                return Narrow(read(num_arms, levels), placement.latents)
    return Narrow(wide if num_arms == wide.num_arms else read(num_arms), {})


def check_model(store: DecisionStore) -> ModelCheck:
    """Judge the model by the rewards so far. Looking changes no later score."""
    snapshot = store.snapshot
    if not isinstance(snapshot.setup.policy, ModelPolicy | Learner):
        raise ValueError("A check needs a policy with a model, such as pb.Thompson(model).")
    if snapshot.program is None:
        return report(snapshot.totals.monitor, None, Names(None, {}))
    learner = snapshot.program.learner("A check")
    if learner.transform is not None:
        return report(snapshot.totals.monitor, learner.model, Names(None, {}), _TRANSFORMED)
    return whole_posterior(store, snapshot, []).check()
