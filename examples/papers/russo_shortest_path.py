"""The quickest way over a binomial bridge of 220 roads (Russo et al., 2018), by SciPy's solver."""

from itertools import pairwise

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.sparse import csgraph, csr_array

import ppl_bandits as pb
from examples import running

SIDE = 11  # crossings along each side of a grid, which takes 20 stages from corner to corner
ROADS = [(a, a + SIDE) for a in range(SIDE**2 - SIDE)]
ROADS += [(a, a + 1) for a in range(SIDE**2) if (a + 1) % SIDE]


def travel(arm: Array, num_arms: int, reward: Array | None = None) -> None:
    """Each road has an unknown mean time, and a trip's time on it is log-normal around that."""
    with numpyro.plate("road", num_arms):
        log_mean = numpyro.sample("log_mean", dist.Normal(-0.5, 1.0))
    time = dist.LogNormal(log_mean[arm] - 0.5, 1.0)
    numpyro.deterministic("value", -time.mean)
    numpyro.sample("reward", time, obs=reward)


def quickest(values: np.ndarray) -> list[int]:
    """Return the roads of the quickest route. A road's value is minus its mean time."""
    graph = csr_array((-values, np.transpose(ROADS)), shape=(SIDE**2, SIDE**2))
    _, before = csgraph.dijkstra(graph, indices=0, return_predecessors=True)
    route = [SIDE**2 - 1]
    while route[0]:
        route.insert(0, int(before[route[0]]))
    return [ROADS.index(road) for road in pairwise(route)]


def main(arguments: list[str] | None = None) -> tuple[pb.Result, pb.Agent]:
    """Compare three policies on many bridges, and then serve one bridge live."""
    options = running.parser(__doc__).parse_args(arguments)
    env = pb.envs.Slates(pb.envs.FromModel(travel, len(ROADS)), size=20, solve=quickest)
    policies = {"Thompson": pb.Thompson(travel), "greedy": pb.Greedy(travel)}
    policies["5% at random"] = pb.EpsilonGreedy(travel, epsilon=0.05)
    result = pb.simulate(env, policies, horizon=1000, runs=6 if options.quick else 30)
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "russo_shortest_path")

    rng = np.random.default_rng(0)
    log_mean = rng.normal(-0.5, 1.0, len(ROADS))
    agent = pb.Agent(policies["Thompson"], arms=range(len(ROADS)), seed=0)
    for _ in range(300):
        trip = agent.choose_slate(solve=quickest)
        agent.observe(trip.id, rng.lognormal(log_mean[trip.arms] - 0.5, 1.0))
    print(agent.log().to_frame()[["id", "position", "arm", "reward"]].tail(3))
    return result, agent


if __name__ == "__main__":
    main()
