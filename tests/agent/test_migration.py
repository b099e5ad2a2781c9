"""Stores of a released schema open whole, on both databases, whatever befalls the migration."""

import json
import pathlib
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shop
import sqlalchemy as sa
import story
from checks import follows
from scipy import stats
from stores import ARMS, COINS, back_up, connected, query

import ppl_bandits as pb
from ppl_bandits.agent.store.database import schema
from ppl_bandits.agent.store.database.pool import Database
from ppl_bandits.agent.store.sql import from_schema_1, migration

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
RELEASED = json.loads((FIXTURES / "schema-1-shop.json").read_text())
OLD_HEAD = """
SELECT version, revision, sum(c.decisions) FROM ppl_bandits_experiments, ppl_bandits_counters AS c
WHERE number = 1 AND experiment = number GROUP BY version, revision"""
"""What a worker of the release asks first in every call."""
KILLED_HALFWAY = """
import os, signal, sys
import ppl_bandits as pb
from ppl_bandits.agent.store.sql import from_schema_1
fill = from_schema_1._fill_plain_cells
from_schema_1._fill_plain_cells = lambda *x: (fill(*x), os.kill(os.getpid(), signal.SIGKILL))
pb.Agent(pb.Uniform(), store=sys.argv[1])
"""


@pytest.fixture
def old_store(database, tmp_path):
    """The release's store. It made the same tables in PostgreSQL, with longer row numbers."""
    path = shutil.copy(FIXTURES / "schema-1-shop.db", tmp_path / "a.db")
    if database.startswith("sqlite"):
        return database
    tables = sa.MetaData()
    with connected(f"sqlite:///{path}") as source, connected(database) as target:
        tables.reflect(source)
        rows = {
            table: source.execute(table.select()).mappings().all()
            for table in tables.tables.values()
        }
        for table, own in rows.items():
            for column in table.c:
                column.type = column.type.as_generic()
            numbered = "number" in table.c and "entry" not in table.c
            if numbered and "experiments" not in table.name:
                table.c.number.type = sa.BigInteger()
            table.create(target)
            target.execute(table.insert(), own)
            if numbered:
                sequence = f"pg_get_serial_sequence('{table.name}', 'number')"
                target.exec_driver_sql(f"SELECT setval({sequence}, max(number)) FROM {table.name}")
    return database


def check_goes_on_as_the_release_did(url):
    for name, found in shop.finished(url).items():
        # The means are of draws, whose last digits differ between versions of JAX.
        np.testing.assert_allclose(found.pop("means"), RELEASED[name]["means"], rtol=1e-6)
        assert found == {key: RELEASED[name][key] for key in ("pending", "log")}


def columns_of(url):
    with connected(url) as connection:
        found = sa.inspect(connection)
        return {
            table: {(x["name"], str(x["type"]), x["nullable"]) for x in found.get_columns(table)}
            | {tuple(x["column_names"]) for x in found.get_indexes(table)}
            for table in found.get_table_names()
        }


@pytest.mark.both_stacks
def test_workers_that_start_together_migrate_once_and_go_on_as_the_release_did(
    old_store, request, monkeypatch
):
    upgrades = []
    upgrade = from_schema_1.upgrade
    monkeypatch.setattr(from_schema_1, "upgrade", lambda *x: upgrades.append(upgrade(*x)))
    database = Database.open(old_store)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: migration.ensure(database, create=False), range(4)))
    database.close()
    assert len(upgrades) == 1
    with pytest.raises(sa.exc.DBAPIError, match="Upgrade ppl_bandits on this worker") as refusal:
        query(old_store, OLD_HEAD)
    assert not isinstance(refusal.value, sa.exc.IntegrityError)  # which it would retry for ever
    back_up(old_store, request)()

    check_goes_on_as_the_release_did(old_store)
    for name, own in RELEASED.items():
        wanted = "SELECT id, arm, reward, propensity FROM ppl_bandits_log WHERE experiment = :name"
        expected = [(str(id), *rest, pytest.approx(chance)) for id, *rest, chance in own["log"]]
        assert sorted(query(old_store, wanted, name=name)) == sorted(expected, key=lambda x: x[:2])
    wanted = "SELECT CAST(context AS TEXT) FROM ppl_bandits_log WHERE experiment = 'devices'"
    contexts = [json.loads(text) for (text,) in query(old_store, wanted)]
    assert {"device": "desk", "size": 0.5} in contexts
    assert {"device": "phone", "size": 6} in contexts

    with pb.Agent(COINS, store=old_store, name="banner") as agent:
        assert agent.choose(id="visitor é3", time=100).arm == RELEASED["banner"]["log"][3][1]
        assert agent.retract(batch="march") == 2
    with pytest.raises(ValueError, match="floor"):
        pb.Agent(pb.Thompson(COINS.model), store=old_store, name="banner")


def test_migrated_tables_are_those_of_a_new_store(old_store, request, tmp_path):
    sqlite = old_store.startswith("sqlite")
    new = (
        f"sqlite:///{tmp_path}/b.db" if sqlite else request.getfixturevalue("server").new_database()
    )
    for url in (old_store, new):
        pb.Agent(COINS, ARMS, store=url).close()
    assert columns_of(old_store) == columns_of(new)


def test_a_migration_that_is_killed_halfway_leaves_the_old_store(old_store):
    before = columns_of(old_store), query(old_store, OLD_HEAD)
    killed = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, old_store], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert (columns_of(old_store), query(old_store, OLD_HEAD)) == before
    check_goes_on_as_the_release_did(old_store)


@pytest.mark.both_stacks
def test_the_first_schema_opens_and_a_newer_one_is_refused(tmp_path):
    shutil.copy(FIXTURES / "schema-1.db", tmp_path / "a.db")
    with pb.Agent(story.POLICIES["counts"], store=tmp_path / "a.db", name="story") as agent:
        rows = agent.log().to_frame()
        assert (len(rows), agent.arms) == (47, ["red", 7, "blue"])
        agent.update()
        own = rows[(rows["arm"] == "red") & (rows["device"] == "desk")]["reward"]
        assert follows(  # the fixture has also learnt 3 of 10 from `learn`
            agent.posterior.sample(5000)["rate"][:, 1, 0],
            stats.beta(4 + own.sum(), 8 + (1 - own).sum()),
        )
        assert len(story.play(agent, range(50, 55))) == 5
    query(
        f"sqlite:///{tmp_path}/a.db",
        f"UPDATE ppl_bandits_schema SET version = {schema.VERSION + 1}",
    )
    with pytest.raises(ValueError, match=r"schema version 3.*Upgrade"):
        pb.Agent(COINS, ARMS, store=tmp_path / "a.db")


def test_looking_at_a_store_does_not_migrate_it(old_store, tmp_path):
    store = pb.Store(old_store)
    assert set(store.names) == set(RELEASED)
    name = store.names[0]
    calls = [(store.status,), (store.resume,), (store.pause, 0), (store.export, tmp_path / "a.csv")]
    for method, *arguments in calls:
        with pytest.raises(ValueError, match="which upgrades it"):
            method(name, *arguments)
    assert query(old_store, OLD_HEAD)

    database = Database.open(old_store)
    migration.ensure(database, create=False)
    database.close()
    closed = """SELECT coalesce(sum(size), 0) FROM ppl_bandits_decisions WHERE closed_in IS NOT NULL
        AND experiment = (SELECT number FROM ppl_bandits_experiments WHERE name = :name)"""
    for name in RELEASED:  # whose checkpoints are still as the release wrote them
        status = store.status(name)
        ((rows,),) = query(old_store, closed, name=name)
        assert status.updated is None
        assert store.export(name, tmp_path / "a.csv") == rows <= sum(status.counts.values())
