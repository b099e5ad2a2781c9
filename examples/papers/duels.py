"""Plays a script's list of settings, each a paired comparison, into one table and one figure."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import matplotlib.pyplot as plt
import pandas as pd

import ppl_bandits as pb
from examples import running


class Duel(NamedTuple):
    """The arguments of `pb.simulate`. Differences are from the first policy."""

    env: pb.Environment
    policies: dict[str, pb.Policy]
    horizon: int
    runs: int = 100
    update_every: int = 1


def play(
    name: str,
    description: str | None,
    settings: Mapping[str, Callable[[], Duel]],
    arguments: list[str] | None,
) -> dict[str, pb.Result]:
    """Play the settings that the command line asks for, and return their results."""
    parser = running.parser(description)
    parser.add_argument("--only", nargs="+", choices=list(settings), default=list(settings))
    options = parser.parse_args(arguments)
    count, results, tables = len(options.only), {}, {}
    columns = count if count < 4 else -(-count // 2)
    rows = -(-count // columns)
    figure = plt.figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
    for place, title in enumerate(options.only, 1):
        duel = settings[title]()
        if options.quick:
            duel = duel._replace(horizon=duel.horizon // 2, runs=duel.runs // 4)
        results[title] = result = pb.simulate(*duel)
        ax = figure.add_subplot(rows, columns, place)
        pb.plots.regret(result, ax=ax)
        ax.set_title(title)
        final = result.regret.isel(step=-1)
        late = final - result.regret.sel(step=duel.horizon // 2, method="nearest")
        table = {"regret": final, "difference": final - final[0], "second half": late}
        tables[title] = running.intervals(table).round(1)
        tables[title]["unhealthy", "share"] = result.summary()["unhealthy"].round(3)
    print(pd.concat(tables).to_string())
    running.save(figure, options, name)
    return results
