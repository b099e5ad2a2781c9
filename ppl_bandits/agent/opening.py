"""Starts a worker: on a new experiment, on one that exists, or on a saved or copied one."""

import copy
import dataclasses
from typing import Any

from ppl_bandits.agent.saving import saved_snapshot, savefile
from ppl_bandits.agent.saving.archive import FilePath
from ppl_bandits.agent.saving.savefile import Experiment
from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.clock import Clock
from ppl_bandits.agent.state.preparing import fitted_to, with_columns
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Setup
from ppl_bandits.agent.store.base import Contents, Counters, OutdatedError
from ppl_bandits.agent.store.memory import MemoryStore
from ppl_bandits.agent.worker import Worker, unused_id
from ppl_bandits.inputs.columns import check_categories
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
    levels = check_categories(categories)
    table = ArmTable.of(arms, levels)
    table.slots([arm for arm, _ in settings.holdout or ()])
    snapshot = saved_snapshot.first(Setup(policy, table, levels), settings)
    snapshot = with_columns(snapshot, features=table.features)
    known = {"arm", "num_arms", "categories", "reward"} | (
        {"features"} if table.features else set()
    )
    if isinstance(policy, ModelPolicy) and parameters(policy.model).keys() <= known:
        rows = Rows(table.everything.arm, None, table.everything.features)
        snapshot = fitted_to(snapshot, settings, rows, levels, lead=2)[0]
    return Experiment(settings, snapshot, Counters(), Clock(), Contents([], [], [], [], []))


def _name(store: object, name: object) -> str:
    if name is None:
        return "default"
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
) -> Worker:
    """Create an experiment, or join the one that a store has."""
    name = _name(store, name)
    if store is None:
        return Worker(settings, MemoryStore(*_new(policy, arms, categories, settings)), 1)
    from ppl_bandits.agent.store.database import Database  # these load SQLAlchemy
    from ppl_bandits.agent.store.sql import SqlStore

    database = Database(store)
    try:
        while not (joined := SqlStore.join(database, name, settings, policy)):
            try:
                new = _new(policy, arms, categories, settings)
                return Worker(settings, SqlStore.create(database, name, *new), 1)
            except OutdatedError:
                continue
        return Worker(joined.settings, joined, unused_id())
    except BaseException:
        database.close()
        raise


def loaded(
    path: FilePath,
    policy: Policy,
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
    experiment = savefile.restored(saved, policy, None, path)
    settings = experiment.settings._replace(
        seed=experiment.settings.seed if seed is None else seed,
        learning=experiment.settings.learning if learning is None else learning,
    )
    experiment = experiment._replace(settings=settings.checked())
    if store is None:
        return _resumed(Worker(experiment.settings, MemoryStore(*experiment), unused_id()), saved)
    from ppl_bandits.agent.store.database import Database  # these load SQLAlchemy
    from ppl_bandits.agent.store.sql import SqlStore

    database = Database(store)
    try:
        created = SqlStore.create(database, name, *experiment)
    except BaseException as error:
        database.close()
        if isinstance(error, OutdatedError):
            raise ValueError(
                f"The store already has an experiment {name!r}, which a load would overwrite. Join "
                "it with pb.Agent(policy, arms, store=, name=), or load under another name."
            ) from None
        raise
    return _resumed(Worker(experiment.settings, created, unused_id()), saved)


def _resumed(worker: Worker, saved: dict[str, Any]) -> Worker:
    worker.warned = set(saved["warned"])
    worker.doubts = dict(saved["doubts"])
    return worker


def _described(worker: Worker) -> tuple[Policy, saved_snapshot.Prepared | None, object, int | None]:
    """Return the policy, and the arguments from which `_rebuilt` makes a copy of a worker."""
    store = worker.store
    if (address := store.address) is not None:
        return store.snapshot.setup.policy, None, (worker.settings, *address), None
    content = savefile.content_of(worker)
    snapshot = store.snapshot
    # The policy goes as it was read, so that later changes to its globals do not reach the copy.
    prepared = (snapshot.program.policy, snapshot.program.task) if snapshot.program else None
    return snapshot.setup.policy, prepared, content, worker.next_id


def _rebuilt(
    policy: Policy, prepared: saved_snapshot.Prepared | None, content: Any, next_id: int | None
) -> Worker:
    if next_id is None:
        settings, store, name = content
        return opened(policy, [], None, settings, store, name)
    experiment = savefile.restored(content, policy, prepared, _COPY)
    return _resumed(Worker(experiment.settings, MemoryStore(*experiment), next_id), content)


def copied(worker: Worker) -> Worker:
    """Return a copy, which shares the policy, since that never changes."""
    policy, prepared, content, next_id = _described(worker)
    return _rebuilt(policy, prepared, copy.deepcopy(content), next_id)


def pickled(worker: Worker) -> bytes:
    """Return an agent with its code."""
    return pickling.dumps(_described(worker))


def unpickled(data: bytes) -> Worker:
    """Undo `pickled`."""
    policy, prepared, content, next_id = pickling.loads(data)
    if prepared and isinstance(learner := prepared[0], Learner):
        model = for_methods(learner.model, (learner.inference, learner.rule, learner.transform))
        prepared = dataclasses.replace(learner, model=model), prepared[1]
    return _rebuilt(policy, prepared, content, next_id)
