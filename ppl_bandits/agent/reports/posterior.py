"""An agent's snapshot as a `Posterior`, and the check of its model."""

import copy
import dataclasses
import secrets

from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.checking.report import ModelCheck, Names, report
from ppl_bandits.fitting.posterior import Posterior
from ppl_bandits.fitting.stream import Stream
from ppl_bandits.health.fitted import Fitted
from ppl_bandits.inference.narrowed import Narrowed
from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.read import read_like
from ppl_bandits.numerics import random
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import Problem

_TRANSFORMED = "bernoulli_trial and predictor show the model something other than the rewards"


def whole_posterior(
    store: DecisionStore, snapshot: Snapshot, problems: list[Problem], stream: Stream | None = None
) -> Posterior:
    """Return the posterior, with any spare places for arms; later updates leave it as it is.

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


def of_real_arms(whole: Posterior, snapshot: Snapshot) -> Posterior:
    """Return a snapshot's posterior without the spare places."""
    fitted = whole._fitted
    if fitted.model.num_arms in (None, len(snapshot.setup.arms.names)):
        return whole
    method = Narrowed(fitted.inference, fitted.model)
    narrow = copy.copy(whole)
    narrow._fitted = dataclasses.replace(
        fitted, model=model_of_real_arms(snapshot), inference=method
    )
    return narrow


def model_of_real_arms(snapshot: Snapshot) -> Model:
    """Return a snapshot's model without its spare places for arms."""
    program = snapshot.bound
    count = len(snapshot.setup.arms.names)
    known_count, model = program.memo.real_arms or (None, None)
    if model is None or known_count != count:
        policy = snapshot.setup.policy
        assert isinstance(policy, ModelPolicy)
        assert isinstance(program.policy, Learner)
        model = read_like(program.policy.model, policy.model, program.example, count)
        program.memo.real_arms = count, model
    return model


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
