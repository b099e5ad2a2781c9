"""What each policy chooses from a known history, against closed forms."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import ppl_bandits as pb
from ppl_bandits.extend import Batch, Candidates, Feedback, Rows, Task
from ppl_bandits.policies.model_free import ucb_index

pytestmark = pytest.mark.usefixtures("float64")
N = 20_000
BERNOULLI, GAUSSIAN = pb.models.bernoulli, pb.models.gaussian


def share_of_first(policy, arm, reward, step=10, eligible=(True, True), batches=1):
    """How often arm 0 of two is chosen, after rows that were decided one a step."""
    batch = Batch(Rows(np.array(arm)), np.array(reward), np.ones(len(arm)))
    task = Task(batch, 2, 64, N)
    policy, key = policy.prepare(task), jax.random.key(0)

    @eqx.filter_jit
    def play(policy):
        def learn(state, part):
            return policy.update(state, Feedback(*part, part[1][-1]), key)[0], None

        parts = jax.tree.map(lambda x: x.reshape(batches, -1), (batch, np.arange(1, len(arm) + 1)))
        state = jax.lax.scan(learn, policy.init(task, key), parts)[0]
        offer = Candidates(jnp.arange(2), eligible=eligible)
        choose = functools.partial(policy.choose, state, offer, jnp.array(step))
        return jax.vmap(choose)(jax.random.split(key, N)).rows.arm

    return float((play(policy) == 0).mean())


def beats(first, second):
    return integrate.quad(lambda u: second.cdf(first.ppf(u)), 0, 1)[0]


def near(chance):
    return pytest.approx(chance, abs=4 * np.sqrt(chance * (1 - chance) / N))


@pytest.mark.parametrize(
    ("options", "chance"),
    [
        ({}, beats(stats.beta(3, 1), stats.beta(1, 2))),
        ({"floor": 0.2}, 0.1 + 0.8 * beats(stats.beta(3, 1), stats.beta(1, 2))),
        ({"scale": 2.0}, beats(stats.beta(0.75, 0.25), stats.beta(0.25, 0.5))),
        ({"scale": lambda t: t / 5}, beats(stats.beta(0.75, 0.25), stats.beta(0.25, 0.5))),
        ({"discount": 0.5}, beats(stats.beta(1.75, 1), stats.beta(1, 2))),
        (
            {"optimistic": True},
            integrate.quad(lambda u: stats.beta.cdf(max(u ** (1 / 3), 0.75), 1, 2), 0, 1)[0],
        ),
    ],
    ids=["plain", "floor", "scale", "schedule", "discount", "optimistic"],
)
def test_thompson_plays_an_arm_with_its_chance_of_being_best(options, chance):
    policy = pb.Thompson(BERNOULLI, **options)
    assert share_of_first(policy, [0, 0, 1], [1, 1, 0], batches=3) == near(chance)


@pytest.mark.verify(but=["online", "sparse", "svi"])
@pytest.mark.parametrize(
    "method",
    [
        pb.Conjugate(),
        pb.Laplace(),
        pb.Laplace(online=True),
        pb.Laplace("diagonal", True),
        pb.SVI("meanfield"),
        pb.SMC(num_particles=50_000),
    ],
    ids=["exact", "refit", "online", "sparse", "svi", "smc"],
)
def test_methods_forget_rows_but_not_the_prior_and_scale_their_sd(method):
    policy = pb.Thompson(GAUSSIAN, method, scale=1.5, discount=0.5)
    first, second = 1 / (1 + 0.25 + 0.5), 1 / 2  # the posterior variances
    gap = first * (0.25 * 4 + 0.5 * 2) - second * -1
    chance = stats.norm.cdf(gap / (1.5 * np.sqrt(first + second)))
    assert share_of_first(policy, [0, 0, 1], [4.0, 2.0, -1.0], batches=3) == near(chance)


def test_a_value_that_differs_from_the_reward_decides():
    def margin(arm, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms]))
        numpyro.deterministic("value", rate[arm] * jnp.array([1.0, 3.0])[arm])
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    chance = beats(stats.beta(2, 1), stats.beta(1, 1, scale=3))
    assert share_of_first(pb.Thompson(margin), [0], [1]) == near(chance)


def test_greedy_policies():
    assert share_of_first(pb.Greedy(BERNOULLI), [0, 1], [1, 0]) == 1
    assert share_of_first(pb.Greedy(BERNOULLI), [0, 1], [1, 1]) == near(0.5)
    assert share_of_first(pb.EpsilonGreedy(BERNOULLI, 0.3), [0, 1], [1, 0]) == near(0.85)


@pytest.mark.parametrize(("bound", "first"), [(1.9, 1), (2.1, 0)])
def test_upper_bounds_switch_where_the_closed_form_says(bound, first):
    # Arm 0 is N(1, 1/4) and arm 1 is N(0, 1), so their bounds cross at 2 sd.
    rows = [0] * 3, [4 / 3] * 3
    assert share_of_first(pb.LinUCB(GAUSSIAN, bound), *rows) == first
    assert (
        share_of_first(pb.BayesUCB(GAUSSIAN), *rows, step=round(1 / stats.norm.sf(bound))) == first
    )


def test_ucb_index_and_its_held_choice():
    assert ucb_index(jnp.array(5.0), jnp.array(10.0), jnp.array(100)) == pytest.approx(1.440370)
    assert share_of_first(pb.UCB(), [0], [1]) == 0
    assert share_of_first(pb.UCB(), [0, 1], [1, 1]) in (0, 1)


@pytest.mark.parametrize(
    "policy",
    [pb.Thompson(BERNOULLI, floor=0.5), pb.EpsilonGreedy(BERNOULLI, 0.5), pb.UCB(), pb.Uniform()],
    ids=lambda p: type(p).__name__,
)
def test_an_ineligible_arm_is_never_played(policy):
    assert share_of_first(policy, [0, 1], [1, 0], eligible=(False, True)) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: pb.Thompson(BERNOULLI, scale=0),
        lambda: pb.Thompson(BERNOULLI, floor=1.5),
        lambda: pb.Thompson(BERNOULLI, discount=0),
        lambda: pb.Thompson("bernoulli"),
        lambda: pb.EpsilonGreedy(BERNOULLI, np.nan),
        lambda: pb.Laplace("sparse"),
        lambda: pb.SVI("flow"),
        lambda: pb.NUTS(num_samples=0),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ValueError, match=r"must be.*but got"):
        make()


@pytest.mark.parametrize("batches", [1, 4])
def test_a_discount_fades_wins_and_losses_alike_whenever_they_are_learnt(batches):
    arm, reward, weight = (
        [0, 0, 0, 0, 1, 1, 0, 1],
        [0, 0, 0, 1, 0, 1, 1, 0],
        0.7 ** np.arange(8)[::-1],
    )
    counts = np.bincount(2 * np.array(arm) + reward, weight).reshape(2, 2) + 1
    chance = beats(*(stats.beta(wins, losses) for losses, wins in counts))
    policy = pb.Thompson(BERNOULLI, discount=0.7)
    assert share_of_first(policy, arm, reward, batches=batches) == near(chance)


def test_a_failed_fit_makes_half_the_decisions_at_random_and_never_says_stop():
    def exposed(arm, context, num_arms, reward=None):
        rate = numpyro.sample("rate", dist.Gamma(1, 1).expand([num_arms]))
        numpyro.deterministic("value", rate[arm])
        numpyro.sample("reward", dist.Poisson(rate[arm] * context), obs=reward)

    agent = pb.Agent(pb.Thompson(exposed), ["a", "b"])
    agent.learn(["a", "b"], [900, 1], [10.0, 10.0])
    assert agent.should_stop(prob_best=0.95, context=1.0)
    with pytest.warns(pb.InferenceWarning, match="negative weight or exposure"):
        agent.learn(["a"], [1], [-1.0])
    assert agent.probabilities(1.0).tolist() == pytest.approx([0.75, 0.25])
    assert not agent.should_stop(prob_best=0.95, context=1.0)


def test_the_best_arm_for_regret_is_an_eligible_one():
    offer = Candidates(jnp.arange(3), eligible=[True, True, False])
    choice = jax.jit(lambda key: offer.maximise(lambda rows: -1.0 * rows.arm, key))(
        jax.random.key(0)
    )
    assert offer.worth(lambda rows: 1.0 * rows.arm, choice) == (0, 1)
