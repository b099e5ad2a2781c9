"""Ready-made regressions that look their weights up, against rows written out in full."""

import functools

import jax
import numpy as np
import pytest
from numpyro.infer.util import log_density

import ppl_bandits as pb
from ppl_bandits.models import design

CONTEXT = {
    "pair": np.array([[0, 149], [7, 7], [149, 3]]),
    "size": np.array([0.5, np.nan, -2.0]),
    "tier": np.array([1, 0, 1]),
    "user": np.array([4999, 0, 17]),
}


def written_out(users):
    pair = np.eye(150)[CONTEXT["pair"]].reshape(3, -1)
    user = CONTEXT["user"][:, None] % users == np.arange(users)
    size = CONTEXT["size"]
    parts = np.ones(3), pair, np.nan_to_num(size), CONTEXT["tier"], user, np.isnan(size)
    return np.column_stack(parts)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("users", [20, 5000])
def test_a_looked_up_row_equals_its_dense_form(users):
    context = jax.device_put(CONTEXT | {"user": CONTEXT["user"] % users})
    categories = {"pair": 150, "tier": 2, "user": users}
    found = design.Design("context", context, categories, intercept=True, missing=True)
    x = written_out(users)
    weights = np.random.default_rng(0).normal(size=(2, x.shape[1]))
    arm = np.array([1, 0, 1])
    times = jax.jit(lambda weights: (found.times(weights[0]), found.times(weights, arm)))
    assert not found.dense
    np.testing.assert_allclose(times(weights), [x @ weights[0], (x * weights[arm]).sum(1)])
    scales = found.for_each_weight(np.arange(6.0))
    assert scales.tolist() == [0] + [1] * 150 + [2] * 150 + [3, 4] + [5] * users + [3]


@pytest.mark.verify
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("model", [pb.models.hierarchical_logistic, pb.models.horseshoe])
def test_a_shrinking_model_has_the_density_of_its_dense_form(model):
    rng = np.random.default_rng(0)
    x = written_out(5000)[:, 1:]
    width = x.shape[1] + 1
    latents = {name: rng.random(width) for name in ("mean", "spread", "unit")}
    latents |= {
        "offset": rng.normal(size=(2, width)),
        "local": rng.random(width - 1),
        "overall": 1.0,
    }

    def density(inputs, **options):
        given = {"features": inputs}
        if model is pb.models.hierarchical_logistic:
            given = {"context": inputs, "arm": np.array([1, 0, 1]), "num_arms": 2}
        given |= options | {"reward": np.ones(3), "intercept": True}
        return float(log_density(model, (), given, latents)[0])

    categories = {"pair": 150, "tier": 2, "user": 5000}
    assert density(CONTEXT, categories=categories, missing=True) == pytest.approx(density(x), 1e-12)


def test_wide_arms_stay_blocks_of_their_own_under_a_named_method():
    # As one block, these 6,000 weights would be past the limit of a full covariance.
    model = functools.partial(pb.models.linear_per_arm, intercept=True)
    context = {"user": [299, 299, 5]}
    data = {"arm": [19, 19, 0], "reward": [2.0, 3.0, 6.0], "num_arms": 20, "context": context}
    mean, _ = pb.fit(model, pb.Conjugate(), categories={"user": range(300)}, **data).moments()
    expected = np.zeros((20, 301))
    expected[19, [0, 300]] = 1
    expected[0, [0, 6]] = 2
    np.testing.assert_allclose(mean["weights"], expected, atol=1e-12)
