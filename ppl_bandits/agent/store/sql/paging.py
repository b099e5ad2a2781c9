"""Reads one query's rows in pages, which all show the database as it was when the query began."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from ppl_bandits.agent.store import pages
from ppl_bandits.agent.store.database.dialect import PATIENCE
from ppl_bandits.agent.store.database.exchange import RawRow
from ppl_bandits.agent.store.sql import cells
from ppl_bandits.agent.store.sql.link import Link

_Fetch = Callable[[], Sequence[RawRow]]
"""Returns the next rows as the driver's plain tuples, which the garbage collector passes over."""

# A pooler lends one connection for a whole transaction, and the cursor ends with that. The server
# plans for all the rows, and does not keep its old rows for good for a worker that is paused.
_BEGIN = f"""
BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY;
SET LOCAL cursor_tuple_fraction = 1;
SET LOCAL idle_in_transaction_session_timeout = '{6 * PATIENCE}s'
"""


def read(link: Link, query: sa.SelectBase, reader: pages.Reader, **values: int) -> None:
    """Show a reader the decisions that a query selects. It must not sort them, which takes long."""
    names = query.selected_columns.keys()
    with link.database.connected() as connection:
        statement = query.params(e=link.number, **values).compile(
            connection, compile_kwargs={"literal_binds": True}
        )
        cursor = _in_file if connection.dialect.name == "sqlite" else _on_server
        try:
            with cursor(connection.connection.driver_connection, str(statement)) as fetch:
                pages.read_each(_pages(names, fetch), reader)
        except BaseException:
            connection.invalidate()  # it may be broken, or in the middle of a transaction
            raise


@contextlib.contextmanager
def _in_file(connection: Any, statement: str) -> Iterator[_Fetch]:
    with contextlib.closing(connection.execute(statement)) as cursor:
        yield lambda: cursor.fetchmany(pages.SIZE)


@contextlib.contextmanager
def _on_server(connection: Any, statement: str) -> Iterator[_Fetch]:
    connection.execute(f"{_BEGIN}; DECLARE pages NO SCROLL CURSOR FOR {statement}")
    yield lambda: connection.execute(f"FETCH {pages.SIZE} FROM pages", binary=True).fetchall()
    connection.execute("COMMIT")


def _pages(names: Sequence[str], fetch: _Fetch) -> Iterator[pages.Page]:
    while rows := fetch():
        yield _page_of(names, rows)
        if len(rows) < pages.SIZE:  # which spares a trip to the server
            return


def _page_of(names: Sequence[str], rows: Sequence[RawRow]) -> pages.Page:
    page = {name: pages.cells_of(rows, place) for place, name in enumerate(names)}
    if "id" in page:
        page["id"] = json.loads(f"[{','.join(page['id'])}]")
        page["tally"] = [tally or b"" for tally in page["tally"]]
        offers = {gaps: cells.to_offer(gaps, b"") for gaps in set(page["offered_arms"])}
        arms = {gaps: offered and offered.arms for gaps, offered in offers.items()}
        page["offered_arms"] = [arms[gaps] for gaps in page["offered_arms"]]
    return page
