"""Races inference methods inside Thompson sampling, for the `fidelity_*` examples."""

import argparse
from collections.abc import Callable
from typing import Any

import ppl_bandits as pb
from examples import running

APPROXIMATIONS = {
    "Laplace": pb.Laplace(),
    "SVI": pb.SVI(),
    "mean-field": pb.SVI("meanfield"),
    "NUTS": pb.NUTS(),
    "SMC": pb.SMC(),
}


def race(
    name: str,
    env: pb.Environment,
    model: Callable[..., Any],
    methods: dict[str, pb.Inference],
    options: argparse.Namespace,
) -> pb.Result:
    """Print and plot each method's fidelity, regret and cost. A quick race has two methods."""
    chosen = list(methods.items())[: 2 if options.quick else None]
    horizon, runs = (50, 2) if options.quick else (1000, 40)
    result = pb.simulate(
        env,
        {label: pb.Thompson(model, method) for label, method in chosen},
        horizon,
        runs,
        update_every=5,
        checkpoints=2 if options.quick else 5,
        checkpoint_runs=6,
    )
    summary = result.summary()
    table = result.fidelity.isel(step=-1, drop=True).median("run").to_dataframe()
    table = table.drop(columns=["pareto_k", "healthy", "reference_healthy"]).assign(
        regret=summary["mean"],
        plus_minus=summary["high"] - summary["mean"],
        worst_run=result.regret.isel(step=-1).max("run").to_series(),
        unhealthy=summary["unhealthy"],
        microseconds=1e6 * summary["seconds"] / (horizon * runs),
    )
    print(f"After {horizon:,} steps, with distances as medians over runs:")
    print(table.round(2).to_string())
    for plot in (pb.plots.fidelity, pb.plots.final_regret, pb.plots.regret_against_compute):
        running.save(plot(result), options, f"{name}_{plot.__name__}")
    return result


def show(name: str, report: pb.Comparison, options: argparse.Namespace) -> None:
    """Print and plot a comparison on one data set."""
    print(report)
    for plot in (pb.plots.marginals, pb.plots.contours, pb.plots.choices):
        running.save(plot(report), options, f"{name}_{plot.__name__}")
