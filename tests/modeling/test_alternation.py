"""Which models are proved to alternate, and that their effects compute what the model does."""

import functools

import alternating
import jax
import numpy as np
import pytest
from alternating import FACTORISATIONS, HIERARCHIES, LOOK_ALIKES

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data
from ppl_bandits.inference.alternating.passes import picked
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.modeling.alternation.proof import alternation_of
from ppl_bandits.numerics import random

pytestmark = pytest.mark.usefixtures("float64")

DECLARED = {"context": {"user": ["a"]}, "categories": {"user": ["a", "b"]}}
BLOCKS = {
    "plain": [(5, 2), (4, 2)],
    "transposed": [(5, 2), (4, 2), (1, 1)],
    "centred": [(5, 2), (4, 2)],
    "correlated": [(5, 2), (4, 3), (1, 2)],
    "side_features": [(5, 3), (4, 2), (1, 6)],
    "three_way": [(5, 2), (4, 2), (4, 2)],
    "clicks": [(5, 2), (4, 3), (1, 1)],
    "counts": [(5, 2), (4, 2), (1, 1)],
    "pooled_clicks": [(300, 1), (1, 4)],
    "pooled_amounts": [(300, 1), (1, 2)],
    "crossed": [(300, 1), (300, 1), (1, 3)],
}


def read(model):
    return read_data(model, alternating.inputs(model, 6) | {"reward": np.arange(6) % 2})


@pytest.mark.both_stacks
@pytest.mark.verify(but=["side_features", "counts"])
@pytest.mark.parametrize("function", FACTORISATIONS + HIERARCHIES)
def test_the_effects_give_the_models_own_density(function):
    model, batch, *_ = read(function)
    proved = alternation_of(model)
    assert [(group.count, group.size) for group in proved.groups] == BLOCKS[function.__name__]
    effects = Effects(model, proved)

    def both(key):
        free = 0.5 * random.normal(key, (effects.num_hypers,))
        hypers = effects.hypers(free)
        standardised = [
            random.normal(random.fold_in(key, number), (group.count, group.size))
            for number, group in enumerate(proved.groups)
        ]
        tables = [effects.placement(n, hypers).at(z) for n, z in enumerate(standardised)]

        def of_row(row):
            predictors = effects.predictors(
                picked(tables, effects.blocks_of(row.rows)), hypers, row
            )
            return effects.log_likelihood(predictors, hypers, row)

        z = model.unconstrain(effects.latents(standardised, free))
        return jax.vmap(of_row)(batch).sum(), model.log_likelihood(z, batch)

    ours, theirs = jax.jit(jax.vmap(both))(random.key_array(random.key_from_seed(0), 10))
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.verify(but=["squashed", "noisier_when_liked", "households", "pinned"])
@pytest.mark.parametrize("function", LOOK_ALIKES)
def test_a_look_alike_is_not_alternated(function):
    assert alternation_of(read(function).model) is None


def test_a_spread_that_is_computed_but_never_zero_is_alternated():
    def model(arm, context, num_arms, reward=None):
        own = jax.nn.softplus(alternating.normal("width")) * alternating.normal("raw", num_arms)
        items = alternating.normal("mean") + own
        users = alternating.normal("users", alternating.USERS)
        alternating.observe(users[context["user"]] * items[arm], reward)

    assert alternation_of(read(model).model) is not None


@pytest.mark.verify
@pytest.mark.parametrize(("arms", "alternated"), [(200, False), (300, True)])
def test_only_a_large_hierarchy_is_alternated(arms, alternated):
    assert (
        "Gibbs" in str(pb.explain(pb.models.hierarchical_bernoulli, num_arms=arms))
    ) is alternated


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({}, {"context": {"person": [3]}}, "needs a column named 'user'"),
        ({}, {"context": {"user": [3]}}, "holds names"),
        ({"rank": 0}, DECLARED, "rank must be a whole number"),
        ({"noise": -1.0}, DECLARED, "option noise is -1.0"),
    ],
)
def test_factorised_says_what_it_lacks(options, data, message):
    with pytest.raises(ValueError, match=message):
        pb.fit(
            functools.partial(pb.models.factorised, **options),
            arm=[0],
            reward=[1.0],
            num_arms=2,
            **data,
        )
