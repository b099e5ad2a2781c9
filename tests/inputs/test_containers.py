"""The same data gives the same results, whatever holds it."""

import decimal
import functools
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import ppl_bandits as pb

ROWS, ARMS, LEVELS = 12, [30, 10, 20], {"device": ["watch", "phone", "desk"]}
MODEL = functools.partial(pb.models.linear_per_arm, intercept=True)
pytestmark = pytest.mark.filterwarnings("ignore:(Overlap is poor|Only .* rows matched)")


class Holder:
    """Puts columns in one library's containers. A table's columns come in a random order."""

    def __init__(self, kind, rng):
        self.kind, self.rng = kind, rng

    def _pandas(self, table, first):
        if self.kind == "range index":
            return table.set_axis(pd.RangeIndex(10, 10 + 5 * len(table), 5))
        table = table.set_axis(table.index + 100)  # a default index could mean positions
        return table if first else table.iloc[self.rng.permutation(len(table))]

    def column(self, values, first=False):
        make = {"lists": list, "numpy": np.array, "polars": pl.Series, "arrow": pa.array}
        if self.kind in make:
            return make[self.kind](values)
        return self._pandas(pd.Series(values), first)

    def table(self, columns, first=False):
        columns = {name: columns[name] for name in self.rng.permutation(list(columns)).tolist()}
        frame = pd.DataFrame(columns)
        make = {
            "lists": lambda: frame.to_dict("records"),
            "numpy": lambda: frame.to_records(index=False),
            "polars": lambda: pl.DataFrame(columns),
            "arrow": lambda: pa.table(columns),
        }
        return make[self.kind]() if self.kind in make else self._pandas(frame, first)


def everything(hold, data):
    """Return the results of every entry point."""
    context = {name: data[name] for name in ("device", "age", "x")}
    rows = {
        "arm": hold.column(data["arm"], first=True),
        "reward": hold.column(data["reward"]),
        "context": hold.table(context),
    }
    named = rows | {"arms": hold.column(ARMS, first=True), "categories": LEVELS}
    found = {
        "fit": pb.fit(MODEL, **named).moments()[0],
        "explain": repr(pb.explain(MODEL, **named)),
    }
    table = pb.compare_posteriors(MODEL, {"exact": pb.Conjugate()}, **named).table
    found["compare"] = table.drop(columns=["seconds", "pareto_k"]).to_dict()
    found["calibrate"] = pb.calibrate(MODEL, simulations=20, **named).ranks.to_numpy()

    agent = pb.Agent(pb.Thompson(MODEL), named["arms"], 0, propensities=20, categories=LEVELS)
    agent.learn(**rows)
    ids = [f"visit {number}" for number in range(ROWS)]
    agent.choose_many(hold.table(context, first=True), ids=hold.column(ids))
    agent.observe_many(hold.column(ids, first=True), hold.column(data["reward"]))
    one = hold.table({name: values[:1] for name, values in context.items()})
    one = one[0] if hold.kind == "lists" else one
    agent.choose(one, eligible=hold.column(ARMS[:2], first=True), id="last")
    agent.observe("last", 1.0)
    found["agent"] = agent.log().to_frame().sort_index(axis=1).to_dict()
    found["summary"] = agent.summary(one).to_dict()

    source = hold.table(data, first=True)
    log = pb.read_log(source, propensity=1 / 3, context=list(context), categories=LEVELS)
    chances = np.eye(3)[np.arange(ROWS) % 3]
    target = hold.table({str(arm): chances[:, i].tolist() for i, arm in enumerate(ARMS)})
    found["log"] = log.to_frame().to_dict()
    unlearnt = pb.read_log(source, "arm", "x", 1 / 3, list(context), categories=LEVELS)
    found["evaluate"] = [pb.evaluate(x, unlearnt).to_numpy() for x in (target, agent)]
    found["replay"] = pb.replay(pb.Thompson(MODEL), log).runs.to_numpy()
    found["hash"] = pb.hash_features(source, ["device", ("arm", "age")])

    numbers = hold.table({name: data[name] for name in ("age", "x")}, first=True)
    world = pb.envs.Classification(numbers, hold.column(data["arm"]))
    found["simulate"] = pb.simulate(world, pb.Thompson(MODEL), 20, 2).regret.values
    return found


@pytest.mark.verify
@pytest.mark.parametrize("seed", range(2))
def test_every_entry_point_gives_equal_results_for_every_container(seed):
    rng = np.random.default_rng(seed)
    data = {
        "arm": rng.permutation(ARMS * (ROWS // 3)).tolist(),
        "reward": rng.normal(size=ROWS).tolist(),
        "device": rng.choice(LEVELS["device"], ROWS).tolist(),
        "age": rng.integers(5, size=ROWS).tolist(),
        "x": rng.normal(size=ROWS).tolist(),
    }
    expected = everything(Holder("lists", rng), data)
    x = np.column_stack(
        [np.ones(ROWS), data["age"], np.equal.outer(data["device"], LEVELS["device"]), data["x"]]
    )
    own, y = np.equal(data["arm"], ARMS[0]), np.array(data["reward"])
    ridge = np.linalg.solve(np.eye(6) + x[own].T @ x[own], x[own].T @ y[own])
    np.testing.assert_allclose(expected["fit"]["weights"][0], ridge, atol=1e-9)
    for kind in ("numpy", "shuffled", "range index", "polars", "arrow"):
        np.testing.assert_equal(everything(Holder(kind, rng), data), expected, err_msg=kind)


def seen(context, **options):
    """Return the contexts as an agent logs them."""
    agent = pb.Agent(pb.Uniform(), ["a"], propensities=False, **options)
    made = agent.choose_many(context)
    agent.observe_many(made["id"], np.zeros(len(made)))
    return agent.log()


def test_categorical_columns_keep_their_levels():
    values, levels = ["m", "s"], ["s", "m", "l"]
    frame = pd.DataFrame({"size": pd.Categorical(values, levels)})
    enum = pl.DataFrame({"size": pl.Series(values, dtype=pl.Enum(levels))})
    for table in (frame, enum, pa.table(frame), pa.record_batch(frame)):
        assert seen(table).categories == {"size": levels}
        assert seen(table).to_frame()["size"].tolist() == values
    assert seen(enum.cast({"size": pl.Categorical})).categories == {"size": ["m", "s"]}


def test_an_arrow_table_keeps_the_index_that_pandas_gave_it():
    prices = pd.DataFrame({"price": [2.0, 1.0]}, ["b", "a"])
    by_column = pl.DataFrame({"price": [2.0, 1.0], "arm": ["b", "a"]})
    for table in (pa.table(prices), by_column):
        agent = pb.Agent(pb.Greedy(pb.models.linear), table)
        agent.learn(["a"], [1.0])
        assert agent.arms == ["b", "a"]
        assert agent.summary()["mean"].tolist() == pytest.approx([1.0, 0.5], abs=0.05)
        log = pb.read_log(pl.DataFrame({"arm": ["a", "b"], "reward": [0, 1]}), features=table)
        assert log.to_frame()["price"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "context",
    [
        sparse.csr_matrix([[0, 1.5], [2, 0]]),
        sparse.coo_array([[0, 1.5], [2, 0]]),
        np.ma.masked_equal([[0, 1.5], [2, 0]], -999),
        pl.Series([[0, 1.5], [2, 0]], strict=False),
        pd.Series([[0, 1.5], [2, 0]]),
        [[0, decimal.Decimal("1.5")], [2, False]],
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_containers_of_numbers(context):
    found = seen(context).to_frame()[["context_0", "context_1"]]
    assert found.to_numpy().tolist() == [[0, 1.5], [2, 0]]


HIDDEN = np.ma.masked_equal([1.0, -999.0], -999)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ([1.0, np.inf], "row 1 holds inf"),
        ({"x": [1.5, "n/a"]}, "holds text such as 'n/a'"),
        (sparse.csr_array((10**5, 10**6)), "hashed_logistic"),
        (pl.LazyFrame({"x": [1]}), "collect"),
        (pa.table([[1], [2]], names=["x", "x"]), "same name"),
        ([{"x": 1}, {"y": 1}], "Row 1 of context"),
        ([2**53 + 1, 0.5], "9007199254740993, which would be rounded"),
        (np.array([2**63], np.uint64), "would be rounded"),
        ([10**30], "would be rounded"),
        (pd.to_datetime(["2024-01-01"]), "must hold numbers"),
        ([1j], "must hold numbers"),
    ],
)
def test_what_cannot_be_converted_without_loss_is_refused(context, message):
    with pytest.raises(ValueError, match=message):
        seen(context)


def test_a_masked_reward_is_not_learnt():
    agent = pb.Agent(pb.Uniform(), ["a"])
    ids = agent.choose_many(count=2)["id"]
    for call in (
        lambda: agent.learn(["a", "a"], HIDDEN),
        lambda: agent.observe_many(ids, HIDDEN),
        lambda: agent.observe(ids[1], HIDDEN[1]),
        lambda: pb.fit(pb.models.gaussian, arm=[0, 0], reward=HIDDEN, num_arms=1),
    ):
        with pytest.raises(ValueError, match="masked"):
            call()


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_whole_number_never_shares_a_column_with_a_fraction(order):
    agent = pb.Agent(pb.Uniform(), ["a"])
    first, second = [2**53 + 1, 0.5][::order]
    agent.choose({"x": first})
    with pytest.raises(ValueError, match="would be rounded"):
        agent.choose({"x": second})


COINS = pb.Thompson(pb.models.bernoulli)


def used_agent():
    agent = pb.Agent(pb.Uniform(), ["a"])
    agent.choose(id="first")
    return agent


@pytest.mark.parametrize(
    "call",
    [
        lambda: pb.fit(pb.models.bernoulli, arm=[0], reward=[1], num_arms=10**9),
        lambda: pb.fit(pb.models.bernoulli, arm=range(10**9), reward=[1], num_arms=2),
        lambda: pb.explain(pb.models.bernoulli, num_arms=10**9),
        lambda: pb.envs.FromModel(pb.models.bernoulli, 10**9),
        lambda: pb.Agent(COINS, range(10**9)),
        lambda: pb.Agent(COINS, range(10**30)),
        lambda: pb.Agent(COINS, ["a"], categories={"x": range(10**9)}),
        lambda: used_agent().choose(eligible=range(10**9)),
        lambda: used_agent().choose_many(ids=range(10**9)),
        lambda: used_agent().choose_many(ids=itertools.count()),
        lambda: used_agent().choose_many(count=10**9),
        lambda: used_agent().observe_many(range(10**9), [1]),
        lambda: pb.replay(COINS, pb.read_log(pd.DataFrame({"arm": [0], "reward": 1})), runs=10**9),
        lambda: pb.calibrate(pb.models.bernoulli, simulations=10**9, arm=[0], num_arms=1),
    ],
)
def test_a_request_past_a_limit_is_refused(call):
    with pytest.raises(ValueError, match=r"limit|from \d+ to [\d,]+"):
        call()


PRICES = {"arm": [20, 10], "price": [2.0, 1.0]}


@pytest.mark.parametrize(
    "arms", [PRICES, pd.DataFrame(PRICES), pd.DataFrame(PRICES).to_dict("records")]
)
def test_a_column_names_the_arms_of_a_table(arms):
    agent = pb.Agent(pb.Uniform(), arms, propensities=False)
    agent.observe(agent.choose(eligible=[10]).id, 0)
    assert agent.arms == [20, 10]
    assert agent.log().to_frame()["price"].tolist() == [1]


def test_arms_that_can_be_read_in_two_ways():
    assert pb.Agent(pb.Uniform(), {"a": 9.99, "b": 4.5}).arms == ["a", "b"]
    assert pb.Agent(pb.Uniform(), pd.Series([9.99, 4.5], [7, 3])).arms == [9.99, 4.5]
    with pytest.raises(ValueError, match="either could be the arms"):
        pb.Agent(pb.Uniform(), pd.Series({"a": 9.99, "b": 4.5}))
    with pytest.raises(ValueError, match="same length"):
        pb.Agent(pb.Uniform(), {"arm": ["a"], "price": [1, 2]})
    with pytest.warns(UserWarning, match="the dict's keys"):
        pb.Agent(pb.Uniform(), {"price": [9.99, 4.5]})


def test_columns_named_by_text_and_by_numbers_are_refused():
    table = pd.DataFrame({0: [1.0], "x": [2.0]})
    for call in (
        lambda: seen(table),
        lambda: pb.Agent(pb.Uniform(), table),
        lambda: pb.fit(pb.models.linear, features=table, reward=[1.0]),
        lambda: pb.read_log(table.assign(arm="a", reward=1), context=[0, "x"]),
    ):
        with pytest.raises(ValueError, match="named by text and by numbers"):
            call()


@pytest.mark.parametrize("name", ["context", "features"])
def test_an_agent_that_takes_arrays_gets_logged_columns_in_their_order(name, tmp_path):
    table = pd.DataFrame({"z": [1.0], "a": [0.0]}, ["a"])
    source = pb.Agent(pb.Uniform(), ["a"], propensities=False)
    source.observe(source.choose(**{name: table}).id, 4.0)
    source.save(tmp_path / "agent")
    log = pb.Agent.load(tmp_path / "agent", pb.Uniform()).log()
    assert list(log.to_frame())[-2:] == ["z", "a"]
    model = pb.models.linear_per_arm if name == "context" else pb.models.linear
    agent = pb.Agent(pb.Thompson(model), ["a"])
    agent.learn(["a"], [0.0], **{name: np.zeros((1, 2))})
    agent.learn(log)
    assert agent.posterior.moments()[0]["weights"].ravel() == pytest.approx([2, 0])
    store = source._worker.store  # its columns' order is lost, as in a file of format 1
    store.revise(store.snapshot, store.snapshot.with_setup(columns={}))
    with pytest.warns(UserWarning, match=r"taken as \['a', 'z'\]"):
        agent.learn(source.log())
