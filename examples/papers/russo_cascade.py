"""A list of 100 out of 1,000 items, read from the top to the first click (Russo et al., 2018).

The items below the click were not seen, so they teach nothing.
"""

import functools

import numpy as np

import ppl_bandits as pb
from examples import running

ITEMS = 1000
SHOWN = 100


def main(arguments: list[str] | None = None) -> tuple[pb.Result, pb.Agent]:
    """Compare three policies, and then serve the same lists live."""
    options = running.parser(__doc__).parse_args(arguments)
    rng = np.random.default_rng(0)
    rates = rng.beta(1, 40, ITEMS)
    model = functools.partial(pb.models.bernoulli, alpha=1.0, beta=40.0)
    result = pb.simulate(
        pb.envs.Cascade(rates, size=SHOWN),
        {"Thompson": pb.Thompson(model), "greedy": pb.Greedy(model), "UCB": pb.UCB()},
        horizon=2000 if options.quick else 10_000,
        runs=4 if options.quick else 6,
    )
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "russo_cascade")

    agent = pb.Agent(pb.Thompson(model), arms=range(ITEMS), seed=0, propensities=False)
    for _ in range(200):
        shown = agent.choose_slate(SHOWN)
        clicks = rng.random(SHOWN) < rates[shown.arms]
        seen = clicks.argmax() + 1 if clicks.any() else SHOWN
        agent.observe(shown.id, [*clicks[:seen], *[None] * (SHOWN - seen)])
    print(f"Of {200 * SHOWN:,} items shown live, {agent.summary()['count'].sum():,.0f} were seen.")
    return result, agent


if __name__ == "__main__":
    main()
