"""Worlds whose decisions are slates: a solver's, a cascade's, by position, and as a whole."""

import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import final
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import ppl_bandits as pb
from ppl_bandits.extend import Candidates
from ppl_bandits.sets.solved_slates import HostSolver, SolvedSlates
from ppl_bandits.tracing.precision import in_float64

RATES = np.array([0.2, 0.6, 0.3, 0.9, 0.7, 0.1])
COINS = pb.envs.Bernoulli(RATES)
THOMPSON = pb.Thompson(pb.models.bernoulli)


def totals(result):
    """Return the mean worth of the best decision and of the one played, in each run."""
    steps = int(result.regret["step"][-1])
    played = result.reward.values[..., -1] / steps
    return played + result.regret.values[..., -1] / steps, played


class Counting(pb.Policy):
    """Plays by fixed scores, and holds what it was shown to a test that must pass at the end."""

    scores: np.ndarray
    test: object

    def init(self, task, key):
        return jnp.zeros((2, task.num_arms))

    def update(self, state, feedback, key):
        rows, reward, weight = feedback.batch
        state = state.at[:, rows.arm].add(jnp.stack([weight, weight * reward]))
        return state, {pb.extend.Problem("Wrong counts."): ~self.test(*state, feedback.now)}

    def choose(self, state, offer, step, key):
        return offer.maximise(lambda rows: self.scores[rows.arm], key)


def above_a_half(values):
    return np.flatnonzero(values > 0.5)


class Rota(pb.Environment):
    """In odd rounds, arm 1 is away."""

    num_arms: int = 6

    def offer(self, world, step, key):
        return world, Candidates(jnp.arange(6), eligible=(jnp.arange(6) != 1) | (step % 2 == 0))

    def value(self, world, rows):
        return jnp.asarray(RATES)[rows.arm]

    def reward(self, world, rows, key):
        return jnp.ones(len(rows.arm))


@pytest.mark.both_stacks
def test_a_solver_gets_the_eligible_scores_whole_and_plays_any_number():
    scores = np.array([0.8, 0.9, 0.1, 0.2, 0.3, 0.4]) + 1e-13
    given = set()

    def solve(values):
        assert type(values) is np.ndarray
        given.add(tuple(values))
        return above_a_half(values)

    def only_those_played(shown, _, now):
        return (shown == jnp.array([now, now // 2, 0, 0, 0, 0])).all()

    policy = Counting(scores, only_those_played)
    result = pb.simulate(pb.envs.Slates(Rota(), solve=solve), policy, 10, 4)
    assert {tuple(scores), tuple(np.delete(scores, 1)), tuple(RATES)} <= given
    best, played = totals(result)
    np.testing.assert_allclose(best, 0.9 + 0.7 + 0.6 / 2)
    np.testing.assert_allclose(played, 0.2 + 0.6 / 2)


@cache
def _handed_over():
    """Return a compiled choice under given scores, in a world of negative values."""
    handed = []
    solver = HostSolver(lambda values: handed.append(values) or [0], None)

    @jax.jit
    def choose(scores, explore):
        offer = SolvedSlates(Candidates(np.arange(4)), solver, lambda rows: -1.0 - rows.arm)
        return offer.maximise(lambda rows: scores, jax.random.key(0), explore).position

    return choose, handed


@given(
    st.lists(st.sampled_from([-0.3, -0.7, np.nan]), min_size=4, max_size=4)
    | st.sampled_from([[0.0] * 4, [np.inf] * 4, [np.nan] * 4]),
    st.booleans(),
)
@in_float64
def test_a_solver_gets_finite_values_of_the_worlds_sign(scores, explore):
    choose, handed = _handed_over()
    assert choose(np.array(scores), explore).tolist() == [0, -1, -1, -1]
    assert ((handed[-1] < 0) & np.isfinite(handed[-1])).all()
    if np.isfinite(scores).all() and len(set(scores)) > 1:
        assert sorted(handed[-1]) == sorted(scores)
        assert explore or handed[-1].tolist() == scores


def one_of_each_pair(values):
    assert (values > 0).all()
    assert np.isfinite(values).all()
    return np.arange(0, 6, 2) + values.reshape(3, 2).argmax(1)


@pytest.mark.verify
def test_every_way_to_explore_goes_through_the_solver():
    policies = {
        "uniform": pb.Uniform(),
        "floor": pb.Thompson(pb.models.bernoulli, floor=1.0),
        "epsilon": pb.EpsilonGreedy(pb.models.bernoulli, 1.0),
        "ucb": pb.UCB(),
        "ts": THOMPSON,
    }
    env = pb.envs.Slates(COINS, 3, solve=one_of_each_pair)
    result = pb.simulate(env, policies, 200, 20, delay=3)
    at_random = 200 * (0.4 + 0.6 + 0.6) / 2
    for name in ("uniform", "floor", "epsilon"):
        assert abs(stats.ttest_1samp(final(result, name), at_random).statistic) < 4
    for name in ("ucb", "ts"):
        assert final(result, name).mean() < at_random / 4


@pytest.mark.verify(but=["raises"])
@pytest.mark.parametrize(
    ("bad", "kind", "message", "cause"),
    [
        (lambda values: {}["x"], ValueError, "solve raised KeyError", KeyError),
        (lambda values: [6], ValueError, "from 0 to 5", type(None)),
        (lambda values: [0, 1], ValueError, "needs 1", type(None)),
        (lambda values: exit(3), SystemExit, "3", type(None)),
    ],
    ids=["raises", "index", "size", "exits"],
)
def test_a_solver_that_fails_in_mid_run_raises_its_error(bad, kind, message, cause):
    calls = itertools.count()

    def solve(values):
        return bad(values) if next(calls) == 60 else [values.argmax()]

    with pytest.raises(kind, match=message) as caught:
        pb.simulate(pb.envs.Slates(COINS, 1, solve=solve), pb.Uniform(), 10**6, 4, workers=2)
    assert isinstance(caught.value.__cause__, cause)


@pytest.mark.verify
def test_a_changed_closure_is_seen_and_a_folder_never_resumes_it(tmp_path):
    wanted = [0]
    env = pb.envs.Slates(COINS, solve=lambda values: wanted)
    for members in ([0], [3, 4], []):
        wanted[:] = members
        with pytest.warns(UserWarning, match="cannot be resumed: they go through a solver"):
            result = pb.simulate(env, THOMPSON, 5, 2, folder=tmp_path)
        np.testing.assert_allclose(totals(result), RATES[members].sum())


@pytest.mark.verify
def test_threads_and_executors_give_the_same_runs_and_never_share_a_solver():
    busy = threading.Lock()

    def careful(values):
        assert busy.acquire(blocking=False)
        time.sleep(1e-4)
        busy.release()
        return above_a_half(values)

    def played(solve, **options):
        policy = pb.Thompson(pb.models.bernoulli, floor=0.2)
        return pb.simulate(pb.envs.Slates(COINS, solve=solve), policy, 30, 4, **options).regret

    alone = played(careful, workers=1)
    np.testing.assert_allclose(played(careful, workers=4), alone)
    np.testing.assert_allclose(played(lambda x: jnp.flatnonzero(jnp.asarray(x) > 0.5)), alone)
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_allclose(played(above_a_half, executor=threads, piece_runs=2), alone)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        remote = played(lambda x: np.flatnonzero(x > 0.5), executor=process, piece_runs=4)
    np.testing.assert_allclose(remote, alone)


@pytest.mark.verify
@pytest.mark.parametrize("inside", [False, True])
def test_padding_reveals_no_neighbours(inside):
    def wrapped(env):
        return pb.envs.SideObservations(env, np.eye(6, k=1))

    env = pb.envs.Slates(wrapped(COINS) if inside else COINS, solve=above_a_half)
    policy = Counting(np.eye(6)[3], lambda shown, _, now: (shown == now * (RATES > 0.65)).all())
    assert pb.simulate(env if inside else wrapped(env), policy, 5, 2).problems["Counting"] == []


def test_a_cascade_teaches_down_to_the_first_click():
    def down_to_the_click(shown, clicks, now):
        passed_on = (shown - clicks)[:2] == shown[1:3]
        return (shown[0] == now) & passed_on.all() & (shown[3:] == 0).all()

    result = pb.simulate(
        pb.envs.Cascade(RATES, 3), Counting(-np.arange(6), down_to_the_click), 50, 2
    )
    best, played = totals(result)
    np.testing.assert_allclose(best, 1 - 0.1 * 0.3 * 0.4)
    np.testing.assert_allclose(played, 1 - 0.8 * 0.4 * 0.7)


@pytest.mark.verify
def test_a_cascade_of_100_positions_matches_a_plain_loop():
    rates = np.random.default_rng(0).beta(1, 200, 300)

    def plain(rng):
        wins = np.ones(300)
        losses = np.full(300, 200.0)
        regret = 0.0
        for _ in range(500):
            shown = np.argsort(-rng.beta(wins, losses))[:100]
            regret += np.prod(1 - rates[shown]) - np.prod(1 - np.sort(rates)[-100:])
            clicks = rng.random(100) < rates[shown]
            end = clicks.argmax() + 1 if clicks.any() else 100
            wins[shown[:end]] += clicks[:end]
            losses[shown[:end]] += ~clicks[:end]
        return regret

    model = partial(pb.models.bernoulli, beta=200.0)
    ours = final(pb.simulate(pb.envs.Cascade(rates, 100), pb.Thompson(model), 500, 20), "Thompson")
    theirs = list(map(plain, np.random.default_rng(1).spawn(20)))
    assert abs(stats.ttest_ind(ours, theirs, equal_var=False).statistic) < 4


@pytest.mark.verify
def test_an_unseen_arm_of_a_cascade_reveals_no_neighbours():
    env = pb.envs.SideObservations(pb.envs.Cascade([1, 0, 0, 0], 2), np.eye(4, k=2))
    policy = Counting(
        -np.arange(4), lambda shown, _, now: (shown == now * np.array([1, 0] * 2)).all()
    )
    assert pb.simulate(env, policy, 5, 2).problems["Counting"] == []


@pytest.mark.verify
def test_a_stopping_rule_finds_the_most_attractive_arm_of_a_cascade():
    stop = {"prob_best": 0.99, "error": 0.05}
    result = pb.simulate(
        pb.envs.Cascade([0.1, 0.5, 0.1], 2),
        {"ts": THOMPSON, "u": pb.Uniform()},
        2000,
        10,
        50,
        stop=stop,
    )
    stopping = result.stopping.loc["u"]
    assert stopping["stopped"] > 0.5
    assert stopping["wrong"] == 0


TABLE = np.random.default_rng(0).normal(size=(5, 3))


def by_position(arm, position, num_arms, reward=None):
    mean = numpyro.sample("mean", dist.Normal().expand([num_arms, 3]).to_event(2))
    numpyro.sample("reward", dist.Normal(mean[arm, position], 0.3), obs=reward)


class Shelf(pb.Environment):
    num_arms: int = 5

    def value(self, world, rows):
        return jnp.asarray(TABLE)[rows.arm, rows.position]

    def reward(self, world, rows, key):
        return self.value(world, rows) + 0.3 * jax.random.normal(key, rows.arm.shape)


@pytest.mark.verify(but=["model-3"])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", ["model", "own"])
def test_regret_is_against_the_best_assignment(kind, size):
    env = Shelf() if kind == "own" else pb.envs.FromModel(by_position, 5, {"mean": TABLE})
    result = pb.simulate(pb.envs.Slates(env, size), pb.Thompson(by_position), 200, 4)
    table = TABLE[:, :size]
    most = table[optimize.linear_sum_assignment(table, maximize=True)].sum()
    best, played = totals(result)
    np.testing.assert_allclose(best, most)
    assert most - played.mean() < (most - table.mean(0).sum()) / 5


PRICES = np.linspace(1, 3, 10)
APPEAL = np.random.default_rng(1).normal(size=10) - 1.0


def assortment(slate, context, features, num_arms, reward=None):
    """The customer buys one of the items, or else nothing, which is choice 0."""
    appeal = numpyro.sample("appeal", dist.Normal(-1.0, 1.0).expand([num_arms]).to_event(1))
    logits = jnp.pad(appeal[slate] + context[:, None], ((0, 0), (1, 0)))
    numpyro.deterministic("value", (jax.nn.softmax(logits)[:, 1:] * features).sum(-1))
    numpyro.sample("reward", dist.Categorical(logits=logits), obs=reward)


def shop():
    return pb.envs.FromModel(assortment, 10, {"appeal": APPEAL}, np.array([0.5]), PRICES)


def takings():
    weights = np.exp(APPEAL + 0.5)
    sets = map(list, itertools.combinations(range(10), 3))
    return np.array([weights[x] @ PRICES[x] / (1 + weights[x].sum()) for x in sets])


def test_a_whole_slate_is_compared_with_the_best_of_all():
    best, played = totals(pb.simulate(pb.envs.Slates(shop(), 3), pb.Uniform(), 100, 4))
    np.testing.assert_allclose(best, takings().max())
    assert abs(played.mean() - takings().mean()) < 4 * takings().std() / 20


@pytest.mark.verify
@pytest.mark.slow
def test_an_assortment_is_learnt():
    result = pb.simulate(pb.envs.Slates(shop(), 3), pb.Thompson(assortment), 1000, 2, 25)
    best, played = totals(result)
    assert (best - played).mean() < (takings().max() - takings().mean()) / 3


def duel(slate, num_arms, reward=None):
    skill = numpyro.sample("skill", dist.Normal().expand([num_arms]).to_event(1))
    lead = skill[slate[:, 0]] - skill[slate[:, 1]]
    numpyro.sample("reward", dist.Normal(lead), obs=reward)


class Ring(pb.Environment):
    num_arms: int = 6

    def value(self, world, rows):
        return jnp.asarray(RATES)[rows.slate] @ jnp.array([1.0, -1.0])

    def reward(self, world, rows, key):
        return self.value(world, rows) + jax.random.normal(key, rows.arm.shape)


@pytest.mark.verify
def test_a_users_world_may_value_whole_slates():
    best, played = totals(pb.simulate(pb.envs.Slates(Ring(), 2), pb.Thompson(duel), 500, 4))
    np.testing.assert_allclose(best, 0.8)
    assert played.mean() > 0.5


def top_two(values):
    return np.argsort(-values)[:2]


def trip(slate, num_arms, reward=None):
    time = numpyro.sample("time", dist.Normal().expand([num_arms]).to_event(1))
    numpyro.sample("reward", dist.Normal(time[slate].sum(-1), 0.3), obs=reward)


@pytest.mark.verify
@pytest.mark.parametrize("kind", ["positions", "whole"])
def test_a_solver_takes_a_model_of_positions_or_of_whole_slates(kind):
    first, second = top_two(TABLE[:, 0])
    if kind == "whole":
        model = trip
        env = pb.envs.Slates(pb.envs.FromModel(trip, 5, {"time": TABLE[:, 0]}), 2, solve=top_two)
        most = TABLE[first, 0] + TABLE[second, 0]
    else:
        model = by_position
        env = pb.envs.Slates(Shelf(), solve=top_two)
        most = TABLE[first, 0] + TABLE[second, 1]
    best, played = totals(pb.simulate(env, {"ts": pb.Thompson(model), "u": pb.Uniform()}, 300, 4))
    np.testing.assert_allclose(best, most)
    assert most - played[0].mean() < (most - played[1].mean()) / 4


def duels():
    return pb.envs.Slates(pb.envs.FromModel(duel, 4), 2)


@pytest.mark.verify
@pytest.mark.parametrize("kind", ["whole", "positions", "solved", "cascade"])
def test_checkpoints_delays_and_an_executor_take_every_kind_of_slate(kind):
    env, model = {
        "whole": (duels(), duel),
        "positions": (pb.envs.Slates(Shelf(), 3), by_position),
        "solved": (pb.envs.Slates(COINS, solve=above_a_half), pb.models.bernoulli),
        "cascade": (pb.envs.Cascade(RATES, 3), pb.models.bernoulli),
    }[kind]
    options = {"delay": dist.Poisson(5.0), "checkpoints": [300], "piece_runs": 2}
    with ThreadPoolExecutor(1) as executor:
        result = pb.simulate(env, pb.Thompson(model), 300, 2, 10, executor=executor, **options)
    assert result.fidelity["mean_error"].max() < 1e-6


@pytest.mark.verify
def test_a_misfit_shows_through_a_solvers_padding():
    env = pb.envs.FromModel(partial(pb.models.gaussian, noise=10.0), 200)
    with pytest.warns(pb.ModelWarning):
        pb.simulate(pb.envs.Slates(env, solve=np.argmax), pb.Thompson(pb.models.gaussian), 500, 3)


def play(env, policy=THOMPSON, **options):
    pb.simulate(env, policy, 5, 2, **options)


REFUSED = {
    "no size": (lambda: pb.envs.Slates(COINS), "needs a size"),
    "no function": (lambda: pb.envs.Slates(COINS, solve=[1]), "must be a function"),
    "both": (lambda: pb.envs.Slates(COINS, 2, sum, solve=above_a_half), "Choose one"),
    "long list": (lambda: pb.envs.Cascade(RATES, 7), "size"),
    "bad rates": (lambda: pb.envs.Cascade([0.5, 2], 1), "probability"),
    "nested": (lambda: play(pb.envs.Slates(pb.envs.Cascade(RATES, 2), 2)), "slates of its own"),
    "unwrapped": (lambda: play(pb.envs.FromModel(duel, 4)), "Wrap it as pb.envs.Slates"),
    "solved whole": (
        lambda: pb.envs.Slates(pb.envs.FromModel(duel, 4), solve=above_a_half),
        "Give Slates that size",
    ),
    "worth of whole": (lambda: play(pb.envs.Slates(Ring(), 2, sum)), "values whole slates"),
    "past the shelf": (lambda: play(pb.envs.Slates(Shelf(), 4)), "out of range"),
    "arms for slates": (lambda: play(duels()), "the model takes single arms"),
    "slates for arms": (
        lambda: play(pb.envs.Slates(COINS, 2), pb.Thompson(duel)),
        "gives single arms",
    ),
    "side of whole": (
        lambda: play(pb.envs.SideObservations(duels(), np.eye(4, k=1))),
        "one reward for a whole slate",
    ),
    "stop whole": (
        lambda: play(duels(), pb.Thompson(duel), stop={"error": 0.05}),
        "Leave stop out",
    ),
    "stop solved": (
        lambda: play(pb.envs.Slates(COINS, solve=above_a_half), stop={"error": 0.05}),
        "Leave stop out",
    ),
}


@pytest.mark.verify(but=["no size", "no function", "both", "long list", "nested", "unwrapped"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused(name):
    call, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        call()
