"""Side observations: 30 arms on a ring, where playing one also reveals its nearest neighbours."""

import numpy as np
import pandas as pd
import xarray as xr

import ppl_bandits as pb
from examples import running

ARMS = 30


def main(arguments: list[str] | None = None) -> pd.DataFrame:
    """Print regret by the number of neighbours. One seed gives the same worlds, so runs pair."""
    options = running.parser(__doc__).parse_args(arguments)
    world, policy = pb.envs.FromModel(pb.models.bernoulli, ARMS), pb.Thompson(pb.models.bernoulli)
    apart = (np.arange(ARMS) - np.arange(ARMS)[:, None]) % ARMS
    finals = {}
    for reach in (0, 3) if options.quick else (0, 1, 3, 15):
        graph = np.minimum(apart, ARMS - apart) <= reach
        result = pb.simulate(pb.envs.SideObservations(world, graph), policy, 2000, 100)
        finals[graph[0].sum() - 1] = result.regret[0, :, -1]
    final = xr.concat(list(finals.values()), pd.Index(list(finals), name="neighbours"))
    table = running.intervals({"regret": final, "difference": final - final[0]})
    print(table.round(1).to_string())
    return table


if __name__ == "__main__":
    main()
