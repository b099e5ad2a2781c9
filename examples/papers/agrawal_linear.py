"""Linear Thompson sampling: the theory's scale, OFUL, bounded noise, fixed arms, an adversary."""

import functools

import ppl_bandits as pb
from examples.papers import duels
from examples.papers.duels import Duel

MODEL = functools.partial(pb.models.linear, noise=0.5, prior_sd=0.5)
POLICIES = {"Thompson": pb.Thompson(MODEL), "OFUL": pb.OFUL(MODEL), "greedy": pb.Greedy(MODEL)}


def fresh_arms(bounded: bool) -> Duel:
    """Offer 100 new arms in every round. They explore for free, so greedy does well."""
    env = pb.envs.LinearGaussian(100, 10, 0.5, shared=True, bounded=bounded)
    theory = {"Thompson, g_t": pb.Thompson(MODEL, scale=pb.theory_scale(10))}
    return Duel(env, POLICIES | ({} if bounded else theory), 10_000, 20)


def fixed_arms() -> Duel:
    """Offer the same 100 arms in every round."""
    return Duel(
        pb.envs.LinearGaussian(100, 10, 0.5, shared=True, fixed_arms=True), POLICIES, 10_000
    )


SETTINGS = {
    "fresh-arms": functools.partial(fresh_arms, False),
    "bounded-noise": functools.partial(fresh_arms, True),
    "fixed-arms": fixed_arms,
    "adversary": lambda: Duel(pb.envs.Adversary(10, 10, 0.5), POLICIES, 10_000),
}


def main(arguments: list[str] | None = None) -> dict[str, pb.Result]:
    """Print and plot each setting's regret."""
    return duels.play("agrawal_linear", __doc__, SETTINGS, arguments)


if __name__ == "__main__":
    main()
