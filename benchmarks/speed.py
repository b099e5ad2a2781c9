"""ppl_bandits beside its peers, on the same work in the same run."""

import argparse
import functools
import platform
from collections.abc import Iterator

import hashed_trials
import jax
import numpy as np
import players
import user_models
from timing import Cost, Trial, measure
from trials import ENVS, batched, live, numba_loop, numpyro_padded, numpyro_round, simulated

import ppl_bandits as pb


def races() -> Iterator[tuple[str, dict[str, Trial], list[tuple[str, str]]]]:
    """Yield each group's name, its trials, and its rows: our trial and the peer's."""
    bb, policies = players.bayesianbandits, players.POLICIES
    work = "simulate bernoulli"
    trials = {
        work: simulated(ENVS["bernoulli"], policies["bernoulli"], 10_000),
        "River": live(players.rivers, "bernoulli", 10_000),
        "Numba": numba_loop,
    }
    yield "simulate", trials, [(work, "River"), (work, "Numba")]
    for model in ("linear", "logistic"):
        work = f"simulate {model}"
        trials = {
            work: simulated(ENVS[model], policies[model], 3000),
            "bayesianbandits": live(bb, model, 3000),
        }
        yield "simulate", trials, [(work, "bayesianbandits")]

    env, work = pb.envs.Logistic(10, 10, shared=True), "NUTS after every reward"
    trials = {
        work: simulated(env, pb.Thompson(user_models.shared_logistic, pb.NUTS()), 1000, 2),
        "MCMC.run": numpyro_round,
        "MCMC.run, padded": numpyro_padded,
    }
    yield "nuts", trials, [(work, "MCMC.run"), (work, "MCMC.run, padded")]

    for model in policies:
        work, tallied = f"live {model}", f"live {model}, propensities"
        trials = {
            work: live(players.ours, model, 1000),
            tallied: live(functools.partial(players.ours, propensities=True), model, 1000),
            "bayesianbandits": live(bb, model, 1000),
        }
        rows = [(work, "bayesianbandits"), (tallied, "bayesianbandits")]
        if model == "bernoulli":
            trials["MABWiser"] = live(players.mabwiser, model, 1000)
            rows += [(work, "MABWiser"), (tallied, "MABWiser")]
        yield "live", trials, rows

    work = "choose_many of 1,000"
    trials = {work: batched(players.ours), "bayesianbandits": batched(bb)}
    yield "many", trials, [(work, "bayesianbandits")]

    work = "hashed ads, a candidate"
    trials = {
        work: hashed_trials.scoring(hashed_trials.Ours),
        "Vowpal Wabbit": hashed_trials.scoring(hashed_trials.Wabbit),
    }
    yield "ads", trials, [(work, "Vowpal Wabbit")]


def _regret(cost: Cost) -> str:
    if not cost.regrets:
        return "not played"
    error = np.std(cost.regrets, ddof=1) / len(cost.regrets) ** 0.5
    return f"{np.mean(cost.regrets):.0f} ± {error:.0f}"


def _microseconds(cost: Cost) -> str:
    return f"{float(f'{1e6 * cost.seconds:.3g}'):,.10g}"


def main() -> None:
    """Print the table, a row at a time."""
    parser = argparse.ArgumentParser(description=__doc__)
    groups = ["simulate", "nuts", "live", "many", "ads"]
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {jax.default_backend()}\n")
    head = "work,peer,our µs,its µs,ratio,first call s,our regret,its regret".split(",")
    print("|", " | ".join(head), "|\n" + "| --- " * len(head) + "|")
    for group, trials, rows in races():
        if group not in options.only:
            continue
        costs = dict(zip(trials, measure(list(trials.values()), options.repeats), strict=True))
        for work, peer in rows:
            ours, theirs = costs[work], costs[peer]
            ratio = theirs.seconds / ours.seconds
            cells = [
                work,
                peer,
                *map(_microseconds, (ours, theirs)),
                f"{ratio:.{int(ratio < 20)}f}",
            ]
            cells += [f"{ours.first_call:.1f}", *map(_regret, (ours, theirs))]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
