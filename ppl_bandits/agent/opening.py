"""Starts a worker: on a new experiment, on one that exists, or on a saved or copied one."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ppl_bandits.agent.saving import savefile
from ppl_bandits.agent.saving.archive import FilePath, Saved
from ppl_bandits.agent.saving.saved_snapshot import Prepared
from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.doubts import Doubts
from ppl_bandits.agent.state.experiment import Contents, Counters, Experiment
from ppl_bandits.agent.state.growing import begun, check_gaps, for_setup, with_columns
from ppl_bandits.agent.state.settings import DEFAULT_NAME, Settings, stream_of
from ppl_bandits.agent.state.snapshot import Setup, Snapshot
from ppl_bandits.agent.store import joining
from ppl_bandits.agent.store.memory import MemoryStore
from ppl_bandits.agent.worker import Worker
from ppl_bandits.inputs.containers import listed
from ppl_bandits.inputs.levels import Draft, check_categories
from ppl_bandits.modeling.derived.learnt_prior import inherited_levels
from ppl_bandits.modeling.read import for_methods
from ppl_bandits.modeling.reading.signature import parameters
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.rounds import Rows
from ppl_bandits.system.arguments import check_seed
from ppl_bandits.tracing import pickling

_LONGEST_NAME = 200
_COPY = "The copy of an agent"


def _new(policy: Policy, arms: object, categories: object, settings: Settings) -> Experiment:
    levels = Draft(check_categories(categories), inherited_levels(getattr(policy, "model", None)))
    table = ArmTable.of(arms, levels)
    table.slots([arm for arm, _ in settings.holdout or ()])
    setup = Setup(policy, table, for_setup(levels), first_arms=len(table.names))
    snapshot = Snapshot.first(setup, settings)
    snapshot = with_columns(snapshot, features=table.features)
    # A model that needs nothing from a request is read at once, so that its faults show here.
    known = {"arm", "position", "num_arms", "categories", "reward"}
    if table.features:
        known.add("features")
    if isinstance(policy, ModelPolicy) and parameters(policy.model).keys() <= known:
        rows = Rows(table.everything.arm, None, table.everything.features)
        snapshot, rows = begun(snapshot, settings, rows, levels, lead=2)
        check_gaps(snapshot, rows, lead=2)
    met = {column: own for column, own in levels.whole().items() if own.open}
    return Experiment(settings, snapshot, Counters(), Clock(), Contents.empty(), met)


def _name(store: object, name: object) -> str:
    if name is None:
        return DEFAULT_NAME
    if store is None:
        raise ValueError("name picks an experiment in a store. Pass store= too, or leave name out.")
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ValueError(
            f"name must be text of 1 to {_LONGEST_NAME} printable characters, but got {name!r}."
        )
    return name


def opened(
    policy: Policy,
    arms: object,
    categories: object,
    settings: Settings,
    store: object,
    name: object,
    *,
    doubts: Doubts | None = None,
) -> Worker:
    """Create an experiment, or join the one that a store has, with any `doubts` about that."""
    name = _name(store, name)
    settings = settings._replace(seed=stream_of(settings.seed, name))
    if store is None:
        if arms is None:
            raise ValueError("A new agent needs its arms. Pass arms=, or store= to join one.")
        return Worker(MemoryStore(_new(policy, arms, categories, settings)), Doubts())
    from ppl_bandits.agent.store.sql import opening  # which loads SQLAlchemy

    arms = listed("arms", arms) if isinstance(arms, Iterator) else arms  # to be read twice
    only_joins = arms is None or (isinstance(arms, list | tuple) and not arms)
    with opening.connected(store) as database:
        if only_joins:
            own = opening.joined(database, name, settings, policy)
            existed = True
        else:
            new = functools.partial(_new, policy, arms, categories, settings)
            own, existed = opening.joined_or_created(database, name, settings, policy, new)
        if existed:
            joining.check_categories_agree(own.snapshot.setup, categories)
        if existed and not only_joins:
            joining.check_arms(own.snapshot.setup, arms, own.vocabulary.draft(own.snapshot))
        return Worker(own, doubts or Doubts())


def loaded(
    path: FilePath,
    policy: Policy,
    *,
    seed: object,
    store: object,
    name: object,
    learning: str | None,
    saved_prior: bool,
) -> Worker:
    """Read a saved agent, into memory or into a new experiment of a store."""
    name = _name(store, name)
    saved = savefile.read(path)
    seed = None if seed is None else check_seed(seed)
    policy = savefile.with_saved_prior(policy, saved, path) if saved_prior else policy
    experiment, doubts = savefile.restored(saved, policy, None, path)
    options = experiment.settings._asdict()
    options["seed"] = stream_of(options["seed"] if seed is None else seed, name)
    if learning is not None:
        options["learning"] = learning
    experiment = experiment._replace(settings=Settings.checked(**options))
    if store is None:
        return Worker(MemoryStore(experiment), doubts)
    from ppl_bandits.agent.store.sql import opening  # which loads SQLAlchemy

    with opening.connected(store) as database:
        return Worker(opening.created(database, name, experiment), doubts)


class _Joining(NamedTuple):
    """The copy of a worker that has a store, which joins the same experiment."""

    policy: Policy
    settings: Settings
    address: tuple[object, str]


class _Whole(NamedTuple):
    """The copy of a worker that lives in memory."""

    policy: Policy
    prepared: Prepared | None
    """The policy as it was read, so that later changes to its globals do not reach the copy."""
    content: Saved


def _described(worker: Worker) -> _Joining | _Whole:
    store = worker.store
    if store.address is not None:
        return _Joining(store.snapshot.setup.policy, store.settings, store.address)
    experiment = store.experiment()
    program = experiment.snapshot.program
    return _Whole(
        policy=experiment.snapshot.setup.policy,
        prepared=(program.policy, program.task) if program else None,
        content=savefile.content_of(experiment, worker.doubts),
    )


def _rebuilt(described: _Joining | _Whole) -> Worker:
    if isinstance(described, _Joining):
        return opened(described.policy, None, None, described.settings, *described.address)
    policy, prepared, content = described
    experiment, doubts = savefile.restored(content, policy, prepared, _COPY)
    return Worker(MemoryStore(experiment), doubts)


def copied(worker: Worker) -> Worker:
    """Return a copy, which shares the policy, since that never changes."""
    described = _described(worker)
    if isinstance(described, _Whole):
        described = described._replace(content=copy.deepcopy(described.content))
    return _rebuilt(described)


def learning_otherwise(worker: Worker, learning: str) -> Worker:
    """Return a worker that takes this one's place in its experiment, and learns in another way."""
    store = worker.store
    settings = store.settings._replace(learning=learning)
    if store.address is None:
        worker.close()
        new = Worker(MemoryStore(store.experiment()._replace(settings=settings)), worker.doubts)
    else:
        policy = store.snapshot.setup.policy
        new = opened(policy, None, None, settings, *store.address, doubts=worker.doubts)
        worker.close()  # only now, so that a store which is down leaves the agent as it was
    new.chooser.rehearsed = worker.chooser.rehearsed
    return new


def pickled(worker: Worker) -> bytes:
    """Return an agent with its code."""
    return pickling.dumps(_described(worker))


def unpickled(data: bytes) -> Worker:
    """Undo `pickled`."""
    described = pickling.loads(data)
    if isinstance(described, _Whole) and described.prepared:
        policy, task = described.prepared
        if isinstance(policy, Learner):
            model = for_methods(policy.model, (policy.inference, policy.rule, policy.transform))
            prepared = dataclasses.replace(policy, model=model), task
            described = described._replace(prepared=prepared)
    return _rebuilt(described)
