"""Six posteriors from posteriordb, written as reward models on their raw data.

As a script, it fits each by every method. Its argument is the folder of real data.
"""

import json
import pathlib
import sys
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppl_bandits as pb

FILES = {
    "schools": "eight_schools-eight_schools_noncentered",
    "kidiq": "kidiq-kidscore_momiq",
    "sblrc": "sblrc-blr",
    "kilpisjarvi": "kilpisjarvi_mod-kilpisjarvi",
    "mixture": "low_dim_gauss_mix-low_dim_gauss_mix",
    "process": "gp_pois_regr-gp_pois_regr",
}


def schools(arm, context, num_arms, reward=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("arm", num_arms):
        z = numpyro.sample("z", dist.Normal())
    numpyro.sample("reward", dist.Normal(mu + tau * z[arm], context), obs=reward)


def kidiq(context, reward=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("reward", dist.Normal(beta[0] + beta[1] * context, sigma), obs=reward)


def sblrc(context, reward=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([5]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    numpyro.sample("reward", dist.Normal(context @ beta, sigma), obs=reward)


def kilpisjarvi(context, reward=None):
    alpha = numpyro.sample("alpha", dist.Normal(9.31290322580645, 100))
    beta = numpyro.sample("beta", dist.Normal(0, 1 / 30))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.sample("reward", dist.Normal(alpha + beta * context, sigma), obs=reward)


def mixture(arm, reward=None):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    numpyro.factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    with numpyro.plate("rows", len(arm)):
        z = numpyro.sample("class", dist.Bernoulli(1 - theta))
        numpyro.sample("reward", dist.Normal(mu[z], sigma[z]), obs=reward)


def process(arm, reward=None):
    rho, alpha = (
        numpyro.sample("rho", dist.Gamma(25, 4)),
        numpyro.sample("alpha", dist.HalfNormal(2)),
    )
    x = np.arange(-10, 11, 2)
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(11)
    white = numpyro.sample("white", dist.Normal().expand([11]))
    f = numpyro.deterministic("f", jnp.linalg.cholesky(kernel) @ white)
    numpyro.sample("reward", dist.Poisson(jnp.exp(f[arm])), obs=reward)


def load(folder, name):
    """Return the model, its data and the reference moments."""
    entry = json.loads((folder / "posteriordb" / f"{FILES[name]}.json").read_text())
    raw = entry["data"]
    context, reward = {
        "schools": ("sigma", "y"),
        "kidiq": ("mom_iq", "kid_score"),
        "sblrc": ("X", "y"),
        "kilpisjarvi": ("x", "y"),
        "mixture": ("y", "y"),
        "process": ("x", "k"),
    }[name]
    data = {"context": raw[context], "reward": raw[reward]}
    if name == "schools":
        data |= {"arm": np.arange(8), "num_arms": 8}
    if name == "mixture":
        data = {"arm": np.zeros(1000, int), "reward": data["reward"]}
    if name == "process":
        data = {"arm": np.arange(11), "reward": data["reward"]}
    return globals()[name], data, entry["reference"]


def errors(posterior, reference):
    """Return the largest error of a mean in reference sd, and the worst factor in an sd."""
    draws = posterior.sample(4000)
    if "z" in draws:
        draws["theta"] = draws["mu"][:, None] + draws["tau"][:, None] * draws["z"]
    shifts, factors = [], []
    for label, moments in reference.items():
        site, _, index = label.rstrip("]").partition("[")
        x = draws[site][:, int(index) - 1] if index else draws[site]
        shifts.append(abs(x.mean() - moments["mean"]) / moments["sd"])
        factors.append(max(x.std() / moments["sd"], moments["sd"] / x.std()))
    return max(shifts), max(factors)


def main(folder):
    """Print each fit's errors, and return whether any wrong one was called healthy."""
    methods = {
        "Auto": pb.Auto(),
        "NUTS": pb.NUTS(),
        "Laplace": pb.Laplace(),
        "diagonal": pb.Laplace("diagonal"),
        "SVI": pb.SVI(),
        "mean-field": pb.SVI("meanfield"),
        "low-rank": pb.SVI("lowrank"),
        "SMC": pb.SMC(),
        "Langevin": pb.Langevin(),
    }
    warnings.simplefilter("ignore", pb.InferenceWarning)
    missed = False
    for name in FILES:
        model, data, reference = load(folder, name)
        for label, method in methods.items():
            if label == "SMC" and name in ("kidiq", "kilpisjarvi", "mixture"):
                continue  # it refuses their improper priors
            posterior = pb.fit(model, method, progress=False, **data)
            (shift, factor), ok = errors(posterior, reference), posterior.health.ok
            missed |= ok and not (shift < 0.25 and factor < 1.25)
            verdict = "healthy" if ok else "flagged"
            print(f"{name:12}{label:11}{shift:9.2f}{factor:9.2f}  {verdict}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(pathlib.Path(sys.argv[1])))
