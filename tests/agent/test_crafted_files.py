"""Files that are whole zips, but hold numbers or sizes that no agent could have saved."""

import contextlib
import functools
import io
import json
import operator
import pathlib
import tracemalloc
import zipfile

import numpy as np
import pytest
import story

import ppl_bandits as pb
from ppl_bandits.agent.saving import members, saved_sizes, savefile

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
COINS = pb.Thompson(pb.models.bernoulli)
BOMB = 2**26  # bytes


class File:
    """A saved agent, taken apart."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as archive:
            self.members = {name: archive.read(name) for name in archive.namelist()}
        self.document = json.loads(self.members.pop("agent.json"))

    def __getitem__(self, place):
        keys = [int(key) if key.isdigit() else key for key in place.split("/")]
        return functools.reduce(operator.getitem, keys, self.document)

    def array(self, place):
        return np.load(io.BytesIO(self.members[self[place]["$array"]]))

    def __setitem__(self, place, value):
        if isinstance(value, np.ndarray):
            np.save(file := io.BytesIO(), value)
            value = file.getvalue()
        if isinstance(value, bytes):
            self.members[self[place]["$array"]] = value
        else:
            parent, _, key = place.rpartition("/")
            (self[parent] if parent else self.document)[key] = value

    def spoil(self, place, value):
        """Change a number, or the last one of an array."""
        if isinstance(self[place], dict):
            array = self.array(place)
            (array.view(float) if place.endswith("words") else array).flat[-1] = value
            value = array
        self[place] = value

    def write(self, path, text=None, method=zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr("agent.json", text or json.dumps(self.document))
            for name, content in self.members.items():
                archive.writestr(name, content)
        return path


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """An agent with sums, rows that wait for them, past rows, and recent and open decisions."""
    agent = pb.Agent(COINS, ["a", "b"], seed=0)
    rng = np.random.default_rng(0)
    for count in (2100, 3):
        agent.learn(rng.choice(["a", "b"], count), rng.integers(2, size=count))
    agent.choose()
    agent.observe(agent.choose().id, 1)
    path = tmp_path_factory.mktemp("healthy") / "agent"
    agent.save(path)
    assert pb.Agent.load(path, COINS).summary().equals(agent.summary())
    return path


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("policy/state/posterior.0", np.nan, r"state \(posterior.0\) holds NaN"),
        ("policy/state/posterior.1", np.inf, r"state \(posterior.1\) holds NaN"),
        ("totals/counts", -1, "count is negative"),
        ("totals/check/period", 0, "periods of no length"),
        ("totals/check/occasions", np.nan, "check of its model holds NaN"),
        ("totals/check/scored", 0.5, "no whole number"),
        ("totals/check/waiting/4", np.inf, "check of its model holds an infinity"),
        ("totals/check/tallies/0/1/ranks", np.nan, "check of its model holds NaN"),
        ("totals/evidence/given", np.nan, "count of its evidence"),
        ("totals/evidence/waiting/plays/reward", np.nan, "row of its evidence holds NaN"),
        ("totals/evidence/waiting/plays/weight", -1, "row of its evidence is negative"),
        ("totals/evidence/waiting/plays/arm", 10**9, "unknown arm"),
        ("sums/origin", np.nan, "sum of its evidence"),
        ("sums/powers", np.nan, "sum of its evidence"),
        ("sums/pairs/0", 2**62, "unknown arm"),
        ("sums/pairs/1", np.inf, "sum of its evidence"),
        ("sums/untimed/3", np.nan, "sum of its evidence"),
        ("progress/held", np.nan, "weight of its rows"),
        ("progress/time", np.inf, "time of its last update"),
        ("progress/due", np.nan, "neither true nor false"),
        ("progress/due", True, "awaits a refit"),
        ("settings/window", 10, "open decision has no time"),
        ("progress/lost", -1, "no whole number"),
        ("progress/room", np.nan, "room in its history"),
        ("decisions/time", np.inf, "time of a decision"),
        ("decisions/step", -1, "step of a decision"),
        ("decisions/rows/words", np.inf, "decision holds an infinity"),
        ("decisions/rows/words", -0.5, "propensity is negative"),
        ("decisions/reward/words", np.nan, "reward holds NaN"),
        ("decisions/reward/sizes", 7, "cut off"),
        ("past/0/0/3/4", np.nan, "row from learn holds NaN"),
        ("past/0/0/3/5", -1, "row from learn is negative"),
    ],
)
def test_an_impossible_number_is_refused(healthy, place, value, message, tmp_path):
    file = File(healthy)
    file.spoil(place, value)
    with pytest.raises(ValueError, match=f"is damaged.*{message}"):
        pb.Agent.load(file.write(tmp_path / "agent"), COINS)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ucb", "total", np.nan),
        ("regression", "posterior.gaussian.root", np.nan),
        ("smc", "posterior.pool", np.nan),
        ("laplace", "posterior.history.chunks.rows.context.size", np.inf),
        ("laplace", "posterior.history.used", 10**6),
    ],
)
def test_the_states_of_other_methods_and_formats_are_checked(name, key, value, tmp_path):
    file = File(FIXTURES / "format-1" / f"{name}.agent")
    file.spoil(f"policy/state/{key}", value)
    with pytest.raises(ValueError, match=r"is damaged.*its (state|history)"):
        pb.Agent.load(file.write(tmp_path / "agent"), story.POLICIES[name])


def test_a_particle_without_weight_may_be_nan(tmp_path):
    file = File(FIXTURES / "format-1" / "smc.agent")
    file.spoil("policy/state/posterior.pool", np.nan)
    file.spoil("policy/state/posterior.log_weight", -np.inf)
    agent = pb.Agent.load(file.write(tmp_path / "agent"), story.POLICIES["smc"])
    assert len(agent.log().to_frame()) == 47


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning", "ignore::RuntimeWarning")
@pytest.mark.verify
@pytest.mark.parametrize("name", ["regression", "laplace", "online", "svi", "nuts", "smc"])
@pytest.mark.parametrize(
    ("size", "reward", "weight"), [(1e200, 1, 1), (1.0, 1.7e308, 1), (1.0, 1, 1e-320)]
)
def test_an_agent_that_met_extreme_numbers_opens_as_it_was(name, size, reward, weight, tmp_path):
    agent = story.born(name)
    context = {"device": ["desk"] * 2, "size": [size] * 2}
    agent.learn(["red"] * 2, [reward] * 2, context, weight=[weight] * 2)
    agent.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", story.POLICIES[name])
    assert loaded.health.problems == agent.health.problems


def test_a_state_may_be_nan_once_its_fit_has_failed(healthy, tmp_path):
    file = File(healthy)
    file.spoil("policy/state/posterior.0", np.nan)
    file["progress/problems"] = [["The fit failed.", True]]
    with pytest.warns(pb.InferenceWarning, match="The fit failed"):
        assert not pb.Agent.load(file.write(tmp_path / "agent"), COINS).health.ok


def test_sums_that_huge_rewards_overflowed_open(healthy, tmp_path):
    file = File(healthy)
    file.spoil("sums/powers", np.nan)
    file.spoil("sums/pairs/1", np.inf)
    assert len(pb.Agent.load(file.write(tmp_path / "agent"), COINS).log().to_frame()) > 0


class Unbeaten(pb.Policy):
    def init(self, task, key):
        return np.full(task.num_arms, np.inf)

    def choose(self, state, offer, step, key):
        return offer.maximise(lambda rows: state[rows.arm], key)


def test_a_users_own_state_may_hold_any_number(tmp_path):
    agent = pb.Agent(Unbeaten(), ["a"], propensities=False)
    agent.choose()
    agent.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent", Unbeaten()).choose().arm == "a"


@contextlib.contextmanager
def refused_cheaply(message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"is damaged.*{message}"):
            yield
        assert tracemalloc.get_traced_memory()[1] < BOMB / 4
    finally:
        tracemalloc.stop()


def header(shape):
    described = {"descr": "<i8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_2_0(file := io.BytesIO(), described)
    return file.getvalue()


def zeros():
    return np.zeros(BOMB // 8)


@pytest.mark.parametrize(
    ("place", "make", "message"),
    [
        ("policy/state/posterior.0", zeros, "far more than this policy's"),
        ("decisions/rows/words", zeros, "far more than its rows need"),
        ("past/0/0/3/3", zeros, "more past rows than"),
        ("decisions/step", lambda: header((10**6, 0)), "more of 'step' than decisions"),
        ("totals/counts", lambda: header((10**13,)), "the size that its header gives"),
        ("totals/counts", lambda: header((1,) * 10**5), "header of .* is too long"),
        ("unknown", lambda: [[]] * 10**6, "agent.json unpacks to more"),
        ("unknown", lambda: "a" * BOMB, "agent.json unpacks to more"),
        ("unknown", lambda: {"$array": "0.npy"}, "named twice"),
        ("decisions/ids", lambda: [1] * 10**5, "more decisions than"),
        ("arms/capacity", lambda: 10**7, "places for 2 arms"),
        ("capacities", lambda: [["user", 10**7]], "places for 0 levels"),
        ("slate_size", lambda: 10**7, "slates of"),
    ],
)
def test_a_size_that_nothing_accounts_for_is_refused(healthy, place, make, message, tmp_path):
    file = File(healthy)
    file[place] = make()
    file.write(tmp_path / "agent")
    with refused_cheaply(message):
        pb.Agent.load(tmp_path / "agent", COINS)


def test_a_method_of_packing_without_a_limit_is_refused(healthy, tmp_path):
    File(healthy).write(tmp_path / "agent", method=zipfile.ZIP_BZIP2)
    with refused_cheaply("another method"):
        pb.Agent.load(tmp_path / "agent", COINS)


@pytest.mark.parametrize("piece", [1, 2, 3, 100])
def test_signs_inside_text_are_not_counted_as_values(piece, monkeypatch):
    monkeypatch.setattr(members, "_PIECE", piece)
    plain, awkward = (json.dumps([text, [text], 1]).encode() for text in ("a", '\\"[{,\\\\",\\'))
    costs = [members._cost_of_values(io.BytesIO(document)) for document in (plain, awkward)]
    assert costs[0] == costs[1] > 0


@pytest.fixture
def strictly(monkeypatch):
    """Make small files account for every byte, as large ones that compress well must."""
    monkeypatch.setattr(members, "UNQUESTIONED", 0)
    monkeypatch.setattr(saved_sizes, "_USUAL_RATIO", 0)


@pytest.mark.usefixtures("strictly")
def test_the_counts_of_every_released_file_account_for_it():
    paths = sorted(FIXTURES.glob("format-*/*.agent"))
    assert {savefile.read(path)["version"] for path in paths} == {1, 2, 3}


@pytest.mark.verify
def test_a_long_history_of_zeros_loads(tmp_path):
    agent = story.born("laplace", keep_log=False)
    rows = 600_000
    agent.learn(["red"] * rows, [0] * rows, {"device": ["phone"] * rows, "size": [0.0] * rows})
    agent.save(tmp_path / "agent")
    assert pb.Agent.load(tmp_path / "agent", story.POLICIES["laplace"]).health == agent.health


@pytest.mark.usefixtures("strictly")
def test_a_history_may_have_the_places_that_its_rows_account_for(tmp_path):
    file = File(FIXTURES / "format-1" / "laplace.agent")
    for key in file["policy/state"]:
        if "chunks" in key:
            file[f"policy/state/{key}"] = file.array(f"policy/state/{key}").repeat(16, 0)
    with pytest.raises(ValueError, match=r"is damaged.*its history has 32,768 places"):
        savefile.read(file.write(tmp_path / "agent"))
    file["counters/decisions"] = 9000
    state = savefile.read(file.write(tmp_path / "agent"))["policy"]["state"]
    assert state["posterior.history.chunks.weight"].size == 32_768


@pytest.mark.usefixtures("strictly")
@pytest.mark.verify(but=["20000"])
@pytest.mark.parametrize("count", [20_000, 1_000_000])
def test_many_equal_decisions_load(count, tmp_path):
    agent = pb.Agent(pb.Uniform(), ["a"], propensities=False)
    ids = [f"{'[,' * 50}{number}" for number in range(count)]
    agent.observe_many(agent.choose_many(ids=ids, count=count)["id"], np.zeros(count))
    agent.save(tmp_path / "agent")
    assert len(pb.Agent.load(tmp_path / "agent", pb.Uniform()).log().to_frame()) == count
