"""A user's own policies, methods, predictors, sets and offers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from checks import final

import ppl_bandits as pb
from ppl_bandits.extend import Choice, ConvexSet, Offer, Rows

COINS = pb.envs.Bernoulli([0.5, 0.4, 0.3])
SETTING = {"arm": 0}


class Favourite(pb.Policy):
    def init(self, task, key):
        return jnp.array(SETTING["arm"])

    def choose(self, state, offer, step, key):
        return offer.maximise(lambda rows: 1.0 * (2 * rows.arm == state + SETTING["arm"]), key)


class Certain(pb.Inference):
    def init(self, model, plan, key):
        return jnp.zeros(())

    def update(self, model, state, batch, fade, key):
        return state, {}

    def sample(self, model, state, key):
        return model.constrain(jax.nn.one_hot(SETTING["arm"], model.dim))


class Constant(pb.predictors.Predictor):
    def init(self, row):
        return 0

    def predict(self, state, row):
        return 100.0 * (2.0 * (row.arm == SETTING["arm"]) - 1)

    def update(self, state, row, reward):
        return state


class Earnings(pb.Policy):
    """Plays arm 1 once it has earned over 1. Its state starts whole, and becomes a float."""

    def init(self, task, key):
        return jnp.array(0)

    def choose(self, state, offer, step, key):
        return offer.maximise(lambda rows: 1.0 * (rows.arm == (state > 1)), key)

    def update(self, state, feedback, key):
        return state + (feedback.batch.weight * feedback.batch.reward).sum(), {}


def test_a_live_state_may_change_its_type():
    agent, arms = pb.Agent(Earnings(), range(2), propensities=False), []
    for _ in range(4):
        decision = agent.choose()
        agent.observe(decision.id, 0.4)
        arms.append(decision.arm)
    assert arms == [0, 0, 0, 1]


@pytest.mark.verify
@pytest.mark.parametrize(
    "policy",
    [
        Favourite(),
        pb.Thompson(pb.models.gaussian, Certain()),
        pb.Thompson(pb.models.gaussian, predictor=Constant()),
    ],
    ids=["policy", "inference", "predictor"],
)
@pytest.mark.filterwarnings("ignore:Exact moves")  # Certain is a single point
def test_a_changed_global_is_seen(policy, monkeypatch):
    for arm in (0, 2):
        monkeypatch.setitem(SETTING, "arm", arm)
        (regret,) = final(pb.simulate(COINS, {"own": policy}, 200, 1), "own")
        assert regret == pytest.approx(20 * arm, abs=0.5)
        agent = pb.Agent(policy, range(3), propensities=False)
        agent.learn([0, 1, 2], [0, 0, 0])
        assert agent.choose().arm == arm


@pytest.mark.filterwarnings("ignore:Exact moves")
def test_a_changed_global_is_seen_by_fit(monkeypatch):
    for arm in (0, 1):
        monkeypatch.setitem(SETTING, "arm", arm)
        posterior = pb.fit(pb.models.gaussian, Certain(), arm=[0], reward=[1.0], num_arms=2)
        assert posterior.sample(1)["mean"].argmax() == arm


class Counting(Constant):
    def update(self, state, row, reward):
        return state + reward


def test_predictors_that_cannot_serve_are_refused():
    with pytest.raises(ValueError, match="discount does not reach"):
        pb.Thompson(pb.models.linear, discount=0.9, predictor=pb.predictors.Ridge())
    with pytest.raises(ValueError, match="any real number"):
        pb.simulate(COINS, pb.Thompson(pb.models.bernoulli, predictor=Constant()))
    with pytest.raises(ValueError, match=r"such as 0\.0 for 0"):
        pb.Agent(pb.Thompson(pb.models.gaussian, predictor=Counting()), range(2)).choose()


class Diamond(ConvexSet):
    dim: int = eqx.field(static=True)

    @property
    def center(self):
        return jnp.zeros(self.dim)

    def furthest(self, direction):
        return jax.nn.one_hot(jnp.abs(direction).argmax(), self.dim) * jnp.sign(direction)

    def sample(self, key):
        point = jax.random.laplace(key, (self.dim + 1,))
        return point[1:] / jnp.abs(point).sum()


class LooseDiamond(Diamond):
    dim: int


def test_a_convex_set_of_ones_own():
    agent = pb.Agent(pb.Thompson(pb.models.linear), ["only"])
    agent.learn(["only"] * 200, [1.0, -3.0] * 100, features=np.tile(np.eye(2), (100, 1)))
    assert agent.choose_point(Diamond(2)).features.tolist() == [0, -1]
    with pytest.raises(ValueError, match="static=True"):
        agent.choose_point(LooseDiamond(2))


class Pair(Offer):
    @property
    def rows(self):
        return Rows(jnp.arange(2))

    @property
    def playable(self):
        return True

    def maximise(self, score, key, explore=False):
        best = jnp.where(explore, jax.random.bernoulli(key), score(self.rows).argmax())[None]
        return Choice(Rows(best), best)

    def worth(self, value, choice):
        return value(choice.rows).sum(), value(self.rows).max()


class Paired(pb.Environment):
    num_arms: int = 2

    def offer(self, world, step, key):
        return world, Pair()

    def value(self, world, rows):
        return 1.0 * rows.arm

    def reward(self, world, rows, key):
        return rows.arm


@pytest.mark.verify
def test_an_offer_of_ones_own():
    result = pb.simulate(Paired(), pb.Thompson(pb.models.bernoulli), 200, 8)
    assert 0 < final(result, "Thompson").mean() < 5


def test_labels_that_would_be_ignored_are_refused():
    labelled = pd.DataFrame(np.eye(3), list("cba"), list("cba"))
    for make in (
        lambda: pb.sets.Coverage(labelled),
        lambda: pb.sets.Box(0 * labelled["a"], labelled["a"]),
        lambda: pb.envs.SideObservations(COINS, labelled),
        lambda: pb.explain(
            lambda arm, num_arms, reward=None: pb.models.gaussian_process(
                arm, num_arms, reward, kernel=labelled
            ),
            num_arms=3,
        ),
    ):
        with pytest.raises(ValueError, match="read by position"):
            make()


def test_a_policy_can_refuse_its_inputs():
    class Picky(pb.UCB):
        def input_errors(self, data):
            return super().input_errors(data) | {"Nothing will do.": True}

    with pytest.raises(ValueError, match="Nothing will do"):
        pb.Agent(Picky(), ["a"]).choose()
