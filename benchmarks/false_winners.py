"""Counts false winners and missed lifts in worlds that the model does not describe."""

import argparse
import pathlib
import sys
import warnings

import numpy as np

import ppl_bandits as pb

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests" / "support"))
import worlds

POLICIES = pb.Thompson, pb.TopTwo


def cell(world: worlds.World, policy: type, rewards: str, runs: int) -> str:
    """Return the shares of runs that stopped and whose lift covered, and any that kept a loser."""
    stopped, kept, covered = zip(
        *(worlds.play(world, policy, rewards, n) for n in range(runs)), strict=True
    )
    text = (
        f"{100 * np.mean([day is not None for day in stopped]):.1f}, {100 * np.mean(covered):.1f}"
    )
    return f"{text} ({kept.count(0)} wrong)" if world.gain and kept.count(0) else text


def main() -> None:
    """Print a row for each world."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the worlds to play")
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--winner", action="store_true", help="give one arm a real gain")
    kinds = ["clicks", "revenue", "misjudged", "hurdle"]
    parser.add_argument("--rewards", nargs="+", choices=kinds, default=kinds[:2])
    options = parser.parse_args()
    warnings.simplefilter("ignore", pb.ModelWarning)  # the models are meant to be wrong
    warnings.filterwarnings("ignore", "Most decisions have had no reward")
    columns = [(policy, rewards) for rewards in options.rewards for policy in POLICIES]
    print("| world |", " | ".join(f"{p.__name__}, {rewards}" for p, rewards in columns), "|")
    for name, world in (worlds.UNEQUAL if options.winner else worlds.EQUAL).items():
        if not options.only or any(part in name for part in options.only):
            cells = [cell(world, *column, options.runs) for column in columns]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
