"""Draws without a seed go on, so a hand-written Thompson loop explores."""

import copy
import pickle

import numpy as np
import pytest
from scipy import stats

import ppl_bandits as pb

POLICY = pb.Thompson(pb.models.bernoulli)


def fitted(reward=(1, 1, 0), **options):
    return pb.fit(pb.models.bernoulli, arm=[0, 0, 1], reward=reward, num_arms=2, **options)


def taught(**options):
    agent = pb.Agent(POLICY, [0, 1], seed=3, **options)
    agent.learn([0, 0, 1], [1, 1, 0])
    return agent


def draw(posterior, seed=None):
    return posterior.sample(1, seed)["rate"][0, 0]


@pytest.mark.parametrize("source", ["fit", "agent", "predict"])
def test_single_draws_follow_the_posterior(source):
    posterior, agent = fitted(), taught()
    one = {
        "fit": lambda: draw(posterior),
        "agent": lambda: draw(agent.posterior),
        "predict": lambda: agent.posterior.predict(1, arm=[0])["value"][0, 0],
    }[source]
    assert stats.kstest([one() for _ in range(300)], stats.beta(3, 1).cdf).pvalue > 0.001


def test_a_copy_goes_on_where_its_original_was(tmp_path):
    posterior, agent = fitted(), taught()
    earlier = {draw(posterior), draw(agent.posterior)}
    agent.save(tmp_path / "agent")
    agents = [copy.deepcopy(agent), pickle.loads(pickle.dumps(agent)), agent]
    agents.append(pb.Agent.load(tmp_path / "agent", POLICY))
    posteriors = [copy.deepcopy(posterior), pickle.loads(pickle.dumps(posterior)), posterior]
    for twins in (posteriors, [one.posterior for one in agents]):
        (following,) = {draw(twin) for twin in twins}
        assert following not in earlier


def test_seeds_and_summaries_repeat_and_decisions_do_not_move():
    reader, other = taught(), taught()
    summary, moments = reader.summary(), reader.posterior.moments()[0]["rate"]
    assert draw(reader.posterior, 5) == draw(reader.posterior, 5) != draw(reader.posterior)
    assert reader.summary().equals(summary)
    np.testing.assert_array_equal(reader.posterior.moments()[0]["rate"], moments)
    assert [reader.choose().arm for _ in range(30)] == [other.choose().arm for _ in range(30)]
    assert draw(fitted()) == draw(fitted()) != draw(fitted(seed=1))


def test_a_loop_that_fits_anew_does_not_draw_at_one_quantile():
    """The first arm's posterior is the same in both."""
    assert draw(fitted([1, 1, 0])) != draw(fitted([1, 1, 1]))


def test_the_workers_of_a_store_draw_apart(tmp_path):
    url = f"sqlite:///{tmp_path / 'store.db'}"
    with taught(store=url) as one, pb.Agent(POLICY, [0, 1], seed=3, store=url) as other:
        assert draw(one.posterior) != draw(other.posterior)
