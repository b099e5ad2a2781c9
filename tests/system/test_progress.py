"""Long work shows a progress bar, and short work does not."""

import re
import subprocess
import sys
import threading
import time

import pandas as pd
import pytest

import ppl_bandits as pb
from ppl_bandits.system import progress

DATA = {"arm": [0, 1], "reward": [0.3, 1.0], "num_arms": 2}
MODEL = pb.models.gaussian


def evaluate(**options):
    table = pd.DataFrame({"arm": [0, 1] * 100, "reward": 1.0})
    pb.evaluate([0.5, 0.5], pb.read_log(table, propensity=0.5), MODEL, **options)


CALLS = {
    "fit: checking .* 3 of 4 stages": lambda **options: pb.fit(MODEL, **DATA, **options),
    "compare_posteriors: checking reference .* 9 of 10": lambda **options: pb.compare_posteriors(
        MODEL, {"exact": pb.Conjugate()}, **DATA, **options
    ),
    "calibrate: simulating: +50%.*100%": lambda **options: pb.calibrate(
        MODEL, simulations=20, **DATA, **options
    ),
    "evaluate: fold 3 of 3 .* 5 of 6": evaluate,
    "UCB: 100%": lambda **options: pb.simulate(pb.envs.Bernoulli([0.5]), pb.UCB(), 5, **options),
}


@pytest.fixture
def impatient(monkeypatch):
    """Draw every change, from the start."""
    make = progress._Bar
    at_once = {"delay": 0, "mininterval": 0}
    monkeypatch.setattr(progress, "_Bar", lambda *args, **kw: make(*args, **kw | at_once))


@pytest.mark.verify
@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("shown", CALLS)
def test_long_work_shows_a_bar_unless_it_is_turned_off(shown, capsys):
    CALLS[shown]()
    assert re.search(shown, capsys.readouterr().err)
    CALLS[shown](progress=False)
    assert capsys.readouterr().err == ""


@pytest.mark.usefixtures("impatient")
def test_the_clock_runs_during_a_step(capsys):
    with progress.Progress("work", 2, True):
        deadline, drawn = time.monotonic() + 30, ""
        while not re.search(r"0 of 2 stages done, 00:(?!00)", drawn):
            assert time.monotonic() < deadline
            time.sleep(0.1)
            drawn += capsys.readouterr().err


@pytest.mark.usefixtures("impatient")
def test_the_time_left_leaves_out_the_first_step(capsys):
    with progress.Progress("work", 10, True, even=True) as bar:
        bar._bar.start_t -= 600  # as if it had compiled for ten minutes
        bar.begin("looping")
        bar.begin("looping")
    assert re.search(r"20%[^<]*10:0\d<00:", capsys.readouterr().err)


def test_short_work_and_errors_leave_nothing_behind(capsys):
    threads = set(threading.enumerate())
    with pytest.raises(ValueError, match="needs 'arm'"):
        pb.fit(MODEL)
    with pytest.raises(ValueError, match="progress must be"):
        pb.fit(MODEL, **DATA, progress="no")
    assert set(threading.enumerate()) <= threads
    assert capsys.readouterr().err == ""


def test_a_bar_leaves_the_start_method_of_processes_open():
    code = (
        "import multiprocessing; from ppl_bandits.system import progress; "
        "progress.bar('work', 1, True).close(); multiprocessing.set_start_method('spawn')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
