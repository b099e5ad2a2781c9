"""The public way to look after a store's experiments."""

import json
import os
from typing import TYPE_CHECKING, Self

from ppl_bandits.agent.operating import reaching
from ppl_bandits.agent.operating.stored_log import stored_log
from ppl_bandits.agent.reports.status import Status, as_status
from ppl_bandits.agent.saving.archive import Saved
from ppl_bandits.agent.store.database.address import read_location
from ppl_bandits.agent.store.sql import without_model
from ppl_bandits.agent.store.sql.link import Transaction
from ppl_bandits.inputs.containers import NameLike
from ppl_bandits.inputs.names import Places, plain_name
from ppl_bandits.logs import writing
from ppl_bandits.types import Name

if TYPE_CHECKING:
    from ppl_bandits.agent.store.base import Location


class Store:
    """The experiments in a database, for whoever looks after them. It needs no model and no JAX.

    It creates and upgrades nothing. It holds a connection only during a call, so it is safe from
    several threads and across a fork.

    Parameters
    ----------
    location
        The path of an SQLite file or a database's URL, as an `Agent` gets it for `store`.

    Examples
    --------
    >>> import tempfile, ppl_bandits as pb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/shop.db"
    ...     pb.Agent(pb.Uniform(), ["red", "green"], store=path, name="banner").close()
    ...     with pb.Store(path) as store:
    ...         store.names
    ...         store.pause("banner", "green")
    ...         store.status("banner").paused
    ...         store.resume("banner")
    ...         store.export("banner", f"{folder}/banner.csv")
    ['banner']
    'green'
    'green'
    0
    """

    def __init__(self, location: "Location") -> None:
        self._address, self._url = read_location(location)
        self._closed = False
        with reaching.opened(self._url):  # so that a wrong location fails here
            pass

    def __repr__(self) -> str:
        return f"<Store {self._address}>"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._address,)  # which holds no password

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Refuse any further calls."""
        self._closed = True

    @property
    def _location(self) -> object:
        if self._closed:
            raise ValueError("The store has been closed. Open it again with pb.Store.")
        return self._url

    @property
    def names(self) -> list[str]:
        """The names of the experiments, in the order of their creation."""
        with reaching.opened(self._location) as (database, _):
            return list(reaching.numbers_by_name(database))

    def status(self, name: str) -> Status:
        """Tell how an experiment stands. It takes no longer for a long log.

        Parameters
        ----------
        name
            The experiment's name.

        Returns
        -------
        Status
            Its arms, counts, last update and problems.
        """
        with reaching.linked(self._location, name) as link:
            return as_status(without_model.overview(link))

    def pause(self, name: str, arm: NameLike) -> Name:
        """Have every worker serve one arm until `resume`, as `Agent.pause` does.

        Parameters
        ----------
        name
            The experiment's name.
        arm
            The arm's name. The text "1" also finds the arm 1, unless there is an arm "1".

        Returns
        -------
        str, int or float
            The arm's name as the experiment has it.
        """
        wanted = plain_name(arm, "An arm's name")
        with reaching.linked(self._location, name) as link:

            def work(transaction: Transaction) -> Name:
                # A change of arms takes the same lock, and refuses to remove a paused arm.
                _, saved = without_model.described(link, transaction, "setup")
                found = _active_arm(saved["setup"], wanted)
                transaction.take_turn(paused=json.dumps(found))
                return found

            return link.write(work)

    def resume(self, name: str) -> None:
        """End any pause, so that the policy decides again on every worker.

        Parameters
        ----------
        name
            The experiment's name.
        """
        with reaching.linked(self._location, name) as link:
            link.write(lambda transaction: transaction.take_turn(paused=None))

    def export(self, name: str, path: str | os.PathLike[str]) -> int:
        """Write an experiment's log to a file, which is replaced whole or not at all.

        It has the columns of `agent.log().to_frame()`, and any other parts of the reward. In a CSV
        file, text that starts like a formula gets an apostrophe, which `read_log` takes off.

        Parameters
        ----------
        name
            The experiment's name.
        path
            The file to write. Its name ends in ".csv" or ".parquet".

        Returns
        -------
        int
            The number of rows: one for each closed decision, or for each position of its slate.
        """
        write = writing.writer_for(path)
        if self._address.is_at(path):
            raise ValueError(
                f"{self._address} is the store, which this would destroy. Export to another file."
            )
        with reaching.linked(self._location, name) as link:
            log = stored_log(link)
        write(log)
        return len(log)


def _active_arm(setup: Saved, wanted: Name) -> Name:
    names: list[Name] = setup["arms"]["names"]
    active = without_model.active_slots(setup)
    (slot,) = active.find_written([wanted])
    if slot < 0:
        fault = "is unknown" if Places.of(names).find_written([wanted]) == [-1] else "was removed"
        raise ValueError(f"The arm {wanted!r} {fault}. The arms are {list(active)[:20]}.")
    return names[slot]
