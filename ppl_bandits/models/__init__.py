"""Ready-made reward models.

They are plain NumPyro functions and get no special treatment, so they also serve as templates.
Set a prior or a noise level with `functools.partial`, as in
`partial(pb.models.bernoulli, alpha=2.0, beta=50.0)`.

The library calls a model with the inputs that it names, so you never pass these yourself:

- `arm` holds the number of each row's arm, from 0 to `num_arms - 1`.
- `context` describes each row's occasion, and `features` describes its arm. Each is an array
  `[rows, ...]`, or a dict of columns.
- `position` holds each row's place in its slate, from 0.
- `reward` holds each row's reward, and is None while arms are being scored.

The regressions have a weight for the `intercept`, if asked for, and then for each of a table's
columns in the order of their names. An unordered text column has one for each level, except that
beside an intercept a column of two levels has one, for the second.
"""

import ppl_bandits.system.frameworks  # noqa: F401
from ppl_bandits.models.basic import (
    bernoulli,
    gaussian,
    hashed_logistic,
    linear,
    linear_per_arm,
    logistic,
    logistic_per_arm,
    poisson,
)
from ppl_bandits.models.factorised import factorised
from ppl_bandits.models.kernels import gaussian_process, hilbert_gp, hilbert_gp_per_arm
from ppl_bandits.models.positions import position_based
from ppl_bandits.models.shrinkage import hierarchical_bernoulli, hierarchical_logistic, horseshoe

__all__ = [
    "bernoulli",
    "factorised",
    "gaussian",
    "gaussian_process",
    "hashed_logistic",
    "hierarchical_bernoulli",
    "hierarchical_logistic",
    "hilbert_gp",
    "hilbert_gp_per_arm",
    "horseshoe",
    "linear",
    "linear_per_arm",
    "logistic",
    "logistic_per_arm",
    "poisson",
    "position_based",
]
