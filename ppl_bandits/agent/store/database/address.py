"""Reads where a store is, and keeps its password out of every message, file name and pickle."""

import os
import re
import urllib.parse
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import exc

NOT_A_URL = (
    "store is not a valid URL. Write it as postgresql://user:password@host/database, with %40 for "
    "any @ in the password, or give the plain path of an SQLite file."
)
_URL = re.compile(r"://|^\s*(jdbc:)?(sqlite|postgres)[\w+]*:", re.I)
_CONNECTION_STRING = re.compile(
    r"(^|[\s;])(host|hostaddr|server|port|dbname|database|user|service)\s*=|(password|passwd|pwd)\s*="
    r"|^[^/\\]*:(?![/\\]).*@",
    re.I | re.S,
)
# An application's own URL may name another driver. The store always uses psycopg.
_POSTGRESQL = {
    "postgres",
    "postgresql",
    *(f"postgresql+{x}" for x in ("psycopg2", "pg8000", "asyncpg")),
}
_SECRET_KEY = re.compile(r"pass(word|wd)|pwd|secret|token", re.I)


class Address(NamedTuple):
    """A database's URL without its secrets. So it may be shown, and pickled with an agent."""

    url: sa.URL

    def __str__(self) -> str:
        return self.file or self.url.render_as_string()

    @property
    def kind(self) -> str:
        """Either "sqlite" or "postgresql"."""
        return self.url.get_backend_name()

    @property
    def file(self) -> str | None:
        """The path of an SQLite file."""
        return self.url.database if self.kind == "sqlite" else None

    @property
    def may_exist(self) -> bool:
        """False for a file that is not there, which connecting would create."""
        return self.file is None or "uri" in self.url.query or os.path.exists(self.file)

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        """Tell whether a path is that of the SQLite file, or of its journal."""
        if (file := self.file) is None:
            return False
        if "uri" in self.url.query:
            file = urllib.parse.unquote(urllib.parse.urlsplit(file).path)
        return os.path.realpath(path) in {os.path.realpath(file) + x for x in ("", "-wal", "-shm")}


_with_secrets: dict[Address, sa.URL] = {}
"""The URLs as this process was last given them, for the copies of its agents."""


def read_location(location: object) -> tuple[Address, sa.URL]:
    """Return the address of a path or a URL, and the whole URL to connect with."""
    if isinstance(location, Address):
        return location, _with_secrets.get(location) or location.url._replace(password=None)
    url = _as_url(location)
    public = {key: x for key, x in url.query.items() if not _SECRET_KEY.search(key)}
    parts = url.username, url.password and "***", url.host, url.port, url.database
    address = Address(sa.URL.create(url.drivername, *parts, public))
    if address.url != url:
        _with_secrets[address] = url
    return address, url


def scrubbed(text: str, url: sa.URL) -> str:
    """Hide the secrets of a URL in what a driver or a server has said."""
    secrets = [
        x for key, own in url.normalized_query.items() if _SECRET_KEY.search(key) for x in own
    ]
    for secret in filter(None, (url.password, *secrets)):
        text = text.replace(str(secret), "***")
    return text


def _as_url(location: object) -> sa.URL:
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if isinstance(location, str) and location:
        location = _parsed(location)
    if not isinstance(location, sa.URL):  # which is not shown, as it may hold a password
        raise ValueError(
            "store must be a path or an SQLAlchemy URL, but got "
            f"{'empty text' if isinstance(location, str) else type(location).__name__}."
        )
    url = location
    if url.drivername in _POSTGRESQL:
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite":
        return _of_sqlite(url)
    if url.get_backend_name() != "postgresql":
        raise ValueError(f"A store can be SQLite or PostgreSQL, but got {url.drivername!r}.")
    if url.drivername != "postgresql+psycopg":
        raise ValueError(NOT_A_URL)
    return url


def _parsed(text: str) -> sa.URL:
    if not _URL.search(text):
        if _CONNECTION_STRING.search(text):
            raise ValueError(f"store looks like a connection string, not a path. {NOT_A_URL}")
        return sa.URL.create("sqlite", database=text)
    try:
        url = sa.make_url(text)
    except (exc.ArgumentError, ValueError):
        url = None  # and the error, which may quote the text, is not chained to ours
    if url is None or (url.get_backend_name() != "sqlite" and _is_cut_wrongly(url, text)):
        raise ValueError(NOT_A_URL)
    return url


def _is_cut_wrongly(url: sa.URL, text: str) -> bool:
    """Tell whether a piece of the password may have landed in another part of the URL."""
    after_the_password = text.partition("://")[2].partition(":")[2].partition("@")[2]
    if url.password is not None and ("@" in after_the_password or "password=" in str(url.password)):
        return True
    shown = url.username, url.host, url.database, *map(str, url.query.values())
    return any(re.search(r"(password|pwd)\s*=", part or "", re.I) for part in shown)


def _of_sqlite(url: sa.URL) -> sa.URL:
    if url.host or url.username or url.password:
        raise ValueError(NOT_A_URL)
    if url.database in (None, "", ":memory:"):
        raise ValueError("An SQLite store needs a file. To live in memory, leave store out.")
    if "uri" in url.query:
        return url
    return url.set(database=os.path.abspath(os.path.expanduser(str(url.database))))
