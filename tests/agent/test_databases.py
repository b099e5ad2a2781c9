"""Where a store is, how it is reached, and what happens when it cannot be."""

import contextlib
import copy
import os
import pathlib
import pickle
import resource
import shutil
import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from stores import (
    ARMS,
    COINS,
    connected,
    counts,
    counts_of,
    down,
    learnt,
    location,
    play,
    query,
    together,
)

import ppl_bandits as pb
from ppl_bandits.agent.errors import OutdatedError
from ppl_bandits.agent.store.database import address, postgres


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"store": 5}, ValueError, "path or an SQLAlchemy URL"),
        ({"store": "mysql://host/base"}, ValueError, "SQLite or PostgreSQL"),
        ({"store": ":memory:"}, ValueError, "leave store out"),
        ({"name": "banner"}, ValueError, "Pass store="),
        ({"store": "a.db", "name": ""}, ValueError, "name must be text"),
        ({"learning": "later"}, ValueError, "learning must be"),
        ({"store": "no such folder/a.db"}, pb.StoreError, "no such folder does not exist"),
        ({"store": "sqlite://folder/a.db"}, ValueError, "not a valid URL"),
        ({"store": "sqlite:a.db"}, ValueError, "not a valid URL"),
        ({"store": "postgresql:/me:secret@host/a"}, ValueError, "not a valid URL"),
        ({"store": "postgresql+nothing://me:secret@/a"}, ValueError, "not a valid URL"),
        ({"store": "host=db user=me password=secret"}, ValueError, "connection string"),
        ({"store": "Server=db;Pwd=secret;"}, ValueError, "connection string"),
        ({"store": pathlib.Path("dbname=a password = secret")}, ValueError, "connection string"),
        ({"store": "me:secret@host/a"}, ValueError, "connection string"),
        ({"store": " jdbc:postgresql://host/a?password=secret"}, ValueError, "not a valid URL"),
        ({"store": "postgresql://me:my@secret@/a"}, ValueError, "%40"),
        ({"store": "postgresql://me:my@secret/more@/a"}, ValueError, "%40"),
        ({"store": "postgresql://db:5432/a?password=my@secret"}, ValueError, "%40"),
        ({"store": "postgresql://me:secret/a"}, ValueError, "not a valid URL"),
        ({"store": "postgresql:///host=db password=secret"}, ValueError, "not a valid URL"),
        ({"store": b"postgresql://me:secret@/a"}, ValueError, "but got bytes"),
        ({"store": {"password": "secret"}}, ValueError, "but got dict"),
        ({"store": "postgresql:///a?host=/no/folder&password=secret"}, pb.StoreError, "/no/folder"),
        ({"store": "text"}, pb.StoreError, "not a database"),
        ({"store": "postgresql://me:secret@/a?host=/no/such/folder"}, pb.StoreError, r"me:\*\*\*"),
    ],
)
def test_a_bad_store_is_refused(options, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("not a database " * 100)
    with pytest.raises(error, match=message) as refusal:
        pb.Agent(COINS, ARMS, **options)
    assert "secret" not in "".join(traceback.format_exception(refusal.value))
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


@contextlib.contextmanager
def locked(url, request):
    with connected(url.partition("?timeout")[0]) as connection:
        sqlite = url.startswith("sqlite")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if sqlite else "LOCK ppl_bandits_decisions")
        yield


@contextlib.contextmanager
def full(url, request):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("kind", "trouble"),
    [("sqlite", locked), ("sqlite", full), ("postgresql", locked), ("postgresql", down)],
)
def test_an_outage_is_a_clear_error_that_loses_nothing(kind, trouble, request):
    impatient = "?timeout=0.05" if kind == "sqlite" else "&options=-clock_timeout%3D50"
    url = location(kind, request) + impatient
    agent = pb.Agent(COINS, ARMS, store=url)
    ids = [agent.choose(eligible=["a"]).id for _ in range(2)]
    agent.observe(ids[0], 1)
    with trouble(url, request):
        for call in (lambda: agent.choose(eligible=["a"]), lambda: agent.observe(ids[1], 0)):
            with pytest.raises(pb.StoreError, match="make the call again"):
                call()
    agent.observe(ids[1], 0)
    assert counts(agent) == [[1, 0, 0], [1, 0, 0]]
    assert agent.summary()["pending"].sum() == 0
    assert agent.health.ok


def test_a_restart_between_two_calls_goes_unnoticed(server, request):
    agent = pb.Agent(COINS, ARMS, store=server.new_database())
    id = agent.choose().id
    with down(None, request):
        pass
    agent.observe(id, 1)
    assert agent.summary()["count"].sum() == 1


def test_a_copy_joins_though_neither_its_pickle_nor_its_repr_has_the_password(server, monkeypatch):
    url = sa.make_url(server.new_database()).set(password="s3cr@t")
    url = url.update_query_dict({"sslpassword": "s3cr@t too"})
    used = []
    connect = postgres._Connection.connect
    monkeypatch.setattr(
        postgres._Connection, "connect", lambda *x, **y: (used.append(y), connect(*x, **y))[1]
    )
    with pb.Agent(COINS, ARMS, store=url.render_as_string(hide_password=False)) as agent:
        pickled = pickle.dumps(agent)
        assert b"s3cr" not in pickled + repr((agent, agent._worker.store.address)).encode()
        copy.deepcopy(agent).close()
    pickle.loads(pickled).close()
    assert [own["password"] for own in used] == ["s3cr@t"] * 2
    monkeypatch.setattr(address, "_with_secrets", {})  # as in another process
    pickle.loads(pickled).close()
    assert "password" not in used[-1]


def test_sqlite_syncs_every_commit_and_is_refused_if_too_old(tmp_path, monkeypatch):
    with pb.Agent(COINS, ARMS, store=tmp_path / "a.db") as agent:
        database = agent._worker.store._link.database
        full = 2
        assert database.read(sa.text("PRAGMA synchronous")) == [(full,)]
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(pb.StoreError, match=r"SQLite 3\.35 or newer"):
        pb.Agent(COINS, ARMS, store=tmp_path / "a.db")


def race(url):
    """Have workers write at once, in every way, and check that each reward counts once."""
    agents = [pb.Agent(COINS, ARMS, store=url) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(play, agents, ARMS, [[1, 0, 0] * 10] * 3))
    agents[0].learn(["a"], [1], id="march")
    agents[1].retract(batch="march")
    agents[2].pause("b")
    assert agents[0].choose().arm == "b"
    assert counts(agents[0]) == counts_of(agents[1].log()) == [[10] * 3, [20] * 3]
    for agent in agents:
        agent.close()


def test_workers_race_behind_pgbouncer(server):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        pytest.skip("PgBouncer is not installed")
    with server.pooler(program, server.new_database()) as url:
        race(url)


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_workers_race_under_other_defaults_of_the_server(level, server):
    url = server.new_database()
    name = sa.make_url(url).database
    settings = f"default_transaction_isolation = '{level}'", "bytea_output = 'escape'"
    for setting in settings:
        query(url, f"ALTER DATABASE {name} SET {setting}")
    race(url)


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_an_encoding_that_cannot_hold_names_is_refused(encoding, server):
    url = server.new_database(f"ENCODING '{encoding}' TEMPLATE template0")
    with pytest.raises(ValueError, match=f"encoding {encoding}.*UTF8"):
        pb.Agent(COINS, ARMS, store=url)


def test_a_processs_experiments_share_one_pool_until_the_last_is_closed(server):
    url = server.new_database()
    agents = [pb.Agent(COINS, ARMS, store=url, name=str(number)) for number in range(5)]
    for agent in agents:
        agent.choose()
    assert len(server.backends(url)) == 1
    for agent in agents[1:]:
        agent.close()
        agent.close()
    play(agents[0], "a", [1])
    agents[0].close()
    assert agents[0]._worker.store._link.database.dialect.engine.pool.checkedin() == 0


def test_a_paused_server_fails_all_waiting_calls_at_once_and_a_retry_is_safe(server, monkeypatch):
    url = server.new_database()
    agent = pb.Agent(COINS, ARMS, store=url, window=10)
    id = agent.choose(eligible=["a"], time=0).id
    monkeypatch.setattr(postgres, "_SILENCE", 0.5)
    with server.paused(url), pytest.raises(pb.StoreError, match=r"silent.*not known whether"):
        agent.observe(id, 1, add=True, event="order")
    agent.summary()
    # If each of these tried for itself, the second would reach a new process of the server.
    with server.paused(url):
        found = together(agent, [agent.observe, id, 1], [agent.observe, id, 1])
    assert all(isinstance(outcome, pb.StoreError) for outcome in found)
    monkeypatch.undo()
    agent.observe(id, 1, add=True, event="order")
    agent.update(10)
    assert learnt(agent) == [[1, 0, 0], [0, 0, 0]]


def test_a_broken_constraint_is_an_error_and_no_race_goes_on_for_ever(database, monkeypatch):
    agent = pb.Agent(COINS, ARMS, store=database)
    query(database, "CREATE UNIQUE INDEX one_only ON ppl_bandits_decisions (experiment)")
    agent.choose()
    with pytest.raises(pb.StoreError, match=r"(?i)unique.*stored nothing"):
        agent.choose()
    query(database, "DROP INDEX one_only")

    def always_overtaken(*_):
        raise OutdatedError

    with monkeypatch.context() as patch:
        patch.setattr(agent._worker.store, "add", always_overtaken)
        with pytest.raises(pb.StoreError, match="got there first 200 times"):
            agent.choose()
    assert agent.summary()["pending"].sum() == 1


def test_a_lone_workers_call_is_one_round_trip(server, tmp_path):
    agent = pb.Agent(COINS, ARMS, store=server.new_database(), window=100)
    play(agent, "a", [1], time=0)
    with agent._worker.store._link.database.connected() as connection:
        wire = connection.connection.driver_connection.pgconn
    with open(tmp_path / "trace", "w") as trace:
        wire.trace(trace.fileno())
        for now in range(10):
            agent.observe(agent.choose(id=now, time=now).id, 1, time=now)
        agent.observe_many(agent.choose_many(count=16, time=10)["id"], [0] * 16)
        wire.untrace()
    assert (tmp_path / "trace").read_text().count("ReadyForQuery") == 22


def test_an_order_too_large_for_one_message_is_stored_alike(server, monkeypatch):
    monkeypatch.setattr(postgres, "_MOST_BYTES", -1)
    one, other = (
        pb.Agent(COINS, ARMS, store=url, sticky=True) for url in [server.new_database()] * 2
    )
    one.choose(id="v", eligible=["a"])
    other.observe("v", 1)
    other.choose(id="v", eligible=["b"])
    one.observe("v", 0)
    assert learnt(one) == learnt(other) == counts_of(one.log()) == [[1, 0, 0], [0, 1, 0]]
