"""The command line."""

import socket
import subprocess
import sys

import pytest
from served import command, environment
from stores import ARMS, COINS, play

import ppl_bandits as pb
from ppl_bandits.service import commands

SHOP = """
from stores import ARMS, COINS

import ppl_bandits as pb


def agents():
    return {}
"""
TAUGHT = """

def taught():
    agent = pb.Agent(COINS, ARMS, store="a.db", name="past")
    for _ in range(2):
        agent.learn(["a", "b"], [5, 6], trials=100)
    return agent
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Return what runs a command in this process, beside a store of two experiments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pb.Agent(COINS, ARMS, store="a.db", name="banner") as agent:
        play(agent, "b", [1, 0, 1])
        agent.choose(id="open")
    pb.Agent(COINS, ["-10%", 5, "\x1b[2J"], store="a.db", name="price").close()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ppl-bandits", *arguments])
        with pytest.raises(SystemExit) as ended:
            commands.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_status_shows_each_experiment(run):
    code, shown, _ = run("status", "a.db")
    words = " ".join(shown.split())
    assert code == 0
    assert "banner: healthy, running decisions 4 (1 open) rewards 3 (0 late) last update 2" in words
    assert "a 0 b 3 c 0 price: healthy" in words
    assert "\x1b" not in shown


def test_status_fails_for_an_unhealthy_experiment(run):
    with pb.Agent(COINS, store="a.db", name="banner") as agent:
        ids = [agent.choose().id for _ in range(120)]
        with pytest.warns(pb.InferenceWarning, match="no reward"):  # noqa: PT031
            for id in ids[::4]:
                agent.observe(id, 1)
    code, shown, _ = run("status", "a.db")
    assert code == commands.UNHEALTHY
    assert "banner: UNHEALTHY" in shown
    assert "Most decisions have had no reward" in shown


@pytest.mark.parametrize(("typed", "arm"), [("-10%", "-10%"), ("5", 5)])
def test_a_pause_reaches_a_running_agent(run, typed, arm):
    with pb.Agent(COINS, store="a.db", name="price") as agent:
        agent.choose()
        assert run("pause", "a.db", "price", typed)[0] == 0
        assert agent.choose()[1:] == (arm, 1)
        assert f"price: healthy, paused on {typed}" in run("status", "a.db")[1]
        assert run("resume", "a.db", "price")[0] == 0
        assert agent.choose().propensity < 1


def test_export_and_report_write_their_files(run, tmp_path):
    assert run("export", "a.db", "banner", "log.csv") == (0, "Wrote 3 rows to log.csv.\n", "")
    assert pb.read_log("log.csv").to_frame()["reward"].tolist() == [1, 0, 1]
    joins = "[pb.Agent(COINS, store='a.db', name='banner')]"
    (tmp_path / "shop.py").write_text(SHOP.format(joins))
    assert run("report", "shop.py", "banner", "page.html", "--baseline", "b")[0] == 0
    assert "banner" in (tmp_path / "page.html").read_text("utf-8")


def test_past_rows_in_the_file_count_once_however_often_it_runs(run, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP.format("[taught()]") + TAUGHT)
    for _ in range(2):
        assert run("report", "shop.py", "past", "page.html")[0] == 0
    assert pb.Store("a.db").status("past").counts == {"a": 200, "b": 200, "c": 0}


def test_a_report_shows_what_another_worker_has_found(run, tmp_path):
    with pb.Agent(COINS, store="a.db", name="banner") as worker:
        worker._worker.updater.failure = MemoryError()
        with pytest.warns(pb.InferenceWarning, match="Learning has failed"):
            assert not worker.health.ok
    (tmp_path / "shop.py").write_text(SHOP.format("[pb.Agent(COINS, store='a.db', name='banner')]"))
    run("report", "shop.py", "banner", "page.html")
    assert "cannot be trusted" in (tmp_path / "page.html").read_text("utf-8")


def test_four_commands_load_no_jax(run):
    program = """
import sys
from ppl_bandits.service.commands import main
for words in "status a.db", "export a.db banner a.csv", "pause a.db price 5", "resume a.db price":
    sys.argv[1:] = words.split()
    try:
        main()
    except SystemExit as ended:
        assert not ended.code
assert not {"jax", "numpyro", "starlette"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], env=environment(), check=True, timeout=120)


@pytest.mark.parametrize(
    ("words", "returned", "cause"),
    [
        ("stats a.db", None, "No such command"),
        ("pause a.db banner", None, "Missing argument"),
        ("status b.db", None, "does not exist"),
        ("status shop.py", None, "shop.py"),
        ("status postgresql://me:hunter2@/db?host=/nowhere", None, "cannot be used"),
        ("pause a.db baner a", None, "'banner'"),
        ("pause a.db banner z", None, "'z'"),
        ("export a.db banner a.db", None, "a.db"),
        ("export a.db banner no/log.csv", None, "folder"),
        ("serve shop.py --workers 0", None, "--workers"),
        ("serve shp.py", None, "no file shp.py"),
        ("report shop.py banner shop.py", None, "End it in .html"),
        ("report shop.py banner a.html", "nonsense", "shop.py, line 8: NameError"),
        (
            "report shop.py banner a.html",
            "__import__('sys').exit('No DATABASE_URL')",
            "No DATABASE_URL",
        ),
        ("report shop.py banner a.html", "[", "SyntaxError"),
        ("report shop.py banner a.html", "pb.Agent(COINS, ARMS)", "must return a list"),
        ("report shop.py banner a.html", "[COINS]", "not a pb.Agent"),
        ("report shop.py banner a.html", "[pb.Agent(COINS, ARMS)] * 2", "two experiments"),
        ("report shop.py banner a.html", "[pb.Agent(COINS, ARMS)]", "It has ['default']"),
        ("report shop.py default a.html --baseline z", "[pb.Agent(COINS, ARMS)]", "no arm 'z'"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, words, returned, cause):
    (tmp_path / "shop.py").write_text(SHOP.format(returned))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, shown, error = run(*words.split())
    assert (code, shown, error.count("\n")) == (commands.MISTAKE, "", 1)
    assert cause in error
    assert "hunter2" not in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_port_that_is_taken_is_refused_at_once(run, tmp_path):
    (tmp_path / "shop.py").write_text("raise SystemExit('It was not to get so far.')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = run("serve", "shop.py", "--port", str(taken.getsockname()[1]))
    assert (code, "Cannot listen" in error) == (commands.MISTAKE, True)


def test_several_workers_need_a_store(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP.format("[pb.Agent(pb.Uniform(), ARMS)]"))
    done = command("serve", "shop.py", "--port", 0, "--workers", 2, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (commands.MISTAKE, "")
    assert done.stderr.count("\n") == 1, done.stderr
    assert "has no store" in done.stderr
