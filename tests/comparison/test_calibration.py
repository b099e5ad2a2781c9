import numpy as np
import pytest

import ppl_bandits as pb

X = np.random.default_rng(3).normal(size=(12, 2))
COINS = {"arm": [0, 0, 0, 1, 1], "num_arms": 2}


@pytest.mark.verify
@pytest.mark.parametrize(
    ("model", "method", "data"),
    [
        (pb.models.bernoulli, pb.Conjugate(), COINS),
        (pb.models.poisson, pb.NUTS(num_chains=1, num_warmup=150, num_samples=600), COINS),
        pytest.param(pb.models.bernoulli, pb.SMC(1000), COINS, marks=pytest.mark.slow),
        (pb.models.linear, pb.Laplace(), {"features": X}),
        (pb.models.logistic, pb.SVI(), {"features": X}),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_every_method_is_calibrated(model, method, data):
    check = pb.calibrate(model, method, 300, **data)
    assert check.ok, check
    assert np.abs(check.table["coverage_80"] - 0.8).max() < 4 * (0.16 / 300) ** 0.5


class Planted(pb.Inference):
    """Laplace, with every row counted `times` times."""

    times: float
    inner: pb.Inference = pb.Laplace(online=True)

    def prepare(self, model, plan):
        return Planted(self.times, self.inner.prepare(model, plan))

    def init(self, model, plan, key):
        return self.inner.init(model, plan, key)

    def update(self, model, state, batch, fade, key):
        return self.inner.update(
            model, state, batch._replace(weight=self.times * batch.weight), fade, key
        )

    def sample(self, model, state, key):
        return self.inner.sample(model, state, key)


def test_rows_counted_twice_are_caught():
    check = pb.calibrate(pb.models.linear, Planted(2.0), features=X)
    assert not check.ok
    assert check.table["coverage_95"].max() < 0.92
    assert len(pb.plots.calibration(check).axes) == 4


@pytest.mark.verify
def test_ignoring_the_data_is_caught_by_the_log_likelihood():
    check = pb.calibrate(pb.models.linear, Planted(0.0), features=X)
    assert not check.ok
    assert check.table["p_value"].idxmin() == "log_likelihood"
