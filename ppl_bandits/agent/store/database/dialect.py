"""What a store has to know of each kind of database."""

import abc
from typing import Any, ClassVar

import sqlalchemy as sa

from ppl_bandits.agent.store.database.exchange import Order, Reply

PATIENCE = 10
"""The seconds to wait for a lock, for a connection, or for a server to say anything."""


class UnknownFateError(Exception):
    """A commit was asked for and not answered. Its cause is the driver's error."""


class Dialect(abc.ABC):
    """The way into one database. Its connections start no transaction by themselves."""

    engine: sa.Engine
    errors: ClassVar[type[Exception]]
    """The base class of the driver's errors."""

    @abc.abstractmethod
    def check(self, *, create: bool) -> None:
        """Raise unless the database can be a store. One that is missing may be `create`d."""

    @abc.abstractmethod
    def is_sound(self, connection: Any) -> bool:
        """Tell, without a round trip, whether the driver's idle connection still leads there."""

    @abc.abstractmethod
    def create_routines(self, connection: sa.Connection) -> None:
        """Create the view, and any procedure."""

    @abc.abstractmethod
    def failing(self, message: str) -> str:
        """Return an integer expression that fails with this message when it is evaluated."""

    @abc.abstractmethod
    def begin(self, connection: sa.Connection, lock: int) -> None:
        """Start a transaction that runs after any other with this `lock`."""

    @abc.abstractmethod
    def begin_reading(self, connection: sa.Connection) -> None:
        """Start a transaction whose queries all see one moment, and which holds no writer up."""

    def wait_long(self, connection: sa.Connection, seconds: float) -> None:  # noqa: B027
        """Let a connection wait so long for a server, until it goes back to the pool."""

    @abc.abstractmethod
    def exchange(self, connection: Any, order: Order) -> Reply:
        """Carry an order out on the driver's own connection."""

    @abc.abstractmethod
    def is_deadlock(self, error: BaseException) -> bool:
        """Tell whether the database undid a transaction that can simply be run again."""

    @abc.abstractmethod
    def is_lock_timeout(self, error: BaseException) -> bool:
        """Tell whether an error comes from waiting too long for a lock."""
