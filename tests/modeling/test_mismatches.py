"""A wrong shape or type gets a sentence that names the user's argument."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from ppl_bandits import models

Y, WHOLE, PAIRS = [0.0, 1.0, 1.0, 0.0], [0, 1, 0, 1], np.ones((4, 2))


def three(context, reward=None):
    w = numpyro.sample("w", dist.Normal().expand((3,)))
    numpyro.sample("reward", dist.Normal(context @ w), obs=reward)


def by_city(context, reward=None):
    w = numpyro.sample("w", dist.Normal().expand((3,)))
    numpyro.sample("reward", dist.Normal(w[context["city"]] * context["age"]), obs=reward)


def in_parts(arm, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    numpyro.sample("a", dist.Bernoulli(rate), obs=reward["a"])


ENTRIES = {
    "fit": lambda model, context: pb.fit(model, context=context, reward=Y),
    "explain": lambda model, context: pb.explain(model, context=context, reward=Y),
    "choose": lambda model, context: pb.Agent(pb.Thompson(model), [0]).choose_many(context),
    "learn": lambda model, context: pb.Agent(pb.Thompson(model), [0, 1]).learn(WHOLE, Y, context),
    "world": lambda model, context: pb.envs.FromModel(model, 2, context=context),
}


@pytest.mark.both_stacks
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("model", "context", "message"),
    [
        (three, PAIRS, r"context has shape \[rows, 2\], but the model takes \[rows, 3\]"),
        (three, {"p": Y, "q": Y}, r"context is a table .* takes an array \[rows, 3\]"),
        (three, np.ones((4, 0)), "The rows of context are empty"),
        (by_city, {"city": Y, "age": Y}, r"The model needs whole numbers in context\['city'\],"),
        (by_city, {"town": WHOLE, "age": Y}, "The model reads the column 'city', but context has"),
        (by_city, PAIRS, "The model reads the column 'city' by name, .* array as context"),
    ],
    ids=["width", "table", "empty", "index", "column", "array"],
)
def test_an_input_is_named(entry, model, context, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        ENTRIES[entry](model, context)


@pytest.mark.both_stacks
@pytest.mark.filterwarnings("ignore:.*requires ndarray or scalar")  # JAX, of the list
@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (models.gaussian, {"reward": PAIRS}, r"reward has shape \[rows, 2\], .* takes \[rows\]"),
        (in_parts, {"reward": Y}, r"a reward in the parts \['a'\]"),
        (partial(models.bernoulli, alpha=np.ones(3)), {}, r"alpha has shape \(3,\).* needs 2"),
        (partial(models.bernoulli, alpha=[1, 2]), {}, "alpha is a list"),
        (partial(models.gaussian, noise=np.ones(2)), {}, "noise has shape .* one number"),
        (partial(models.gaussian, noise=-1.0), {}, "noise is -1.0"),
        (partial(models.bernoulli, alfa=2), {}, "no option 'alfa'"),
        (models.linear, {"features": np.ones((4, 2, 2)), "reward": Y}, r"takes \[rows, 4\]"),
        (partial(models.hashed_logistic, num_weights=1e3), {"features": [WHOLE] * 4}, "Pass 1000"),
        (models.hashed_logistic, {"features": WHOLE}, r"features has shape \[rows\],"),
    ],
)
def test_a_reward_or_an_option_is_named(model, data, message):
    with pytest.raises(ValueError, match=message):
        pb.explain(model, arm=WHOLE, num_arms=2, **data)


def test_a_fault_of_the_model_itself_is_not_blamed_on_an_input():
    def faulty(context, reward=None):
        w = numpyro.sample("w", dist.Normal().expand((3,)))
        numpyro.sample("reward", dist.Normal((w * np.ones(4)).sum() * context), obs=reward)

    with pytest.raises(ValueError, match=r"(?s)^The model raised .* context \[rows\]"):
        pb.explain(faulty, context=Y, reward=Y)


def with_mean(mean):
    def model(arm, context, features, num_arms, reward=None):
        w = numpyro.sample("w", dist.Normal().expand((num_arms,)))
        numpyro.sample("reward", dist.Normal(mean(w, context, features)[arm]), obs=reward)

    return model


@pytest.mark.both_stacks
@pytest.mark.parametrize(
    ("mean", "context", "message"),
    [
        (lambda w, c, f: w * np.ones(3), Y, "num_arms is 2, but the model has an array for 3 arms"),
        (lambda w, c, f: w * c.age, {"age": Y}, r"Write context\['age'\]"),
        (lambda w, c, f: w if c > 0 else -w, Y, "Use jnp.where"),
        (lambda w, c, f: w[0] * -c, [True] * 4, "Pass 1 and 0 for True and False"),
        (
            lambda w, c, f: w[0] * ((c @ np.ones((3, 4))) * f).sum(-1),
            PAIRS,
            r"The shapes of context \[rows, 2\] and features \[rows, 2\] do not fit",
        ),
    ],
    ids=["arms", "attribute", "if", "truths", "both"],
)
def test_other_slips_get_a_sentence(mean, context, message):
    with pytest.raises(ValueError, match=message):
        pb.explain(with_mean(mean), arm=WHOLE, context=context, features=PAIRS, num_arms=2)
