"""The same simulations on JAX's accelerator and on the machine's CPU, each in its own process."""

import argparse
import json
import os
import subprocess
import sys
import time

import jax
import user_models

import ppl_bandits as pb

WORK = {
    "Bernoulli": (pb.envs.Bernoulli([0.5] + [0.4] * 9), pb.Thompson(user_models.bernoulli)),
    "linear": (pb.envs.LinearGaussian(10, 20, 1.0, shared=False), pb.Thompson(user_models.linear)),
    "logistic": (
        pb.envs.Logistic(10, 20, shared=False),
        pb.Thompson(user_models.logistic, pb.Laplace(online=True)),
    ),
}
HORIZON, RUNS = 1000, (100, 4000)


def measured() -> dict[str, tuple[float, float]]:
    """Return the microseconds of a decision in a warm call, and the mean regret."""
    found = {}
    for name, (env, policy) in WORK.items():
        for runs in RUNS:
            for seed in range(2):
                began = time.perf_counter()
                result = pb.simulate(env, policy, HORIZON, runs, seed=seed, progress=False)
                cost = 1e6 * (time.perf_counter() - began) / (HORIZON * runs)
            found[f"{name} | {runs:,}"] = cost, float(result.regret.values[0, :, -1].mean())
    return found


def _on(platforms: str) -> dict[str, tuple[float, float]]:
    command, env = [sys.executable, __file__, "--alone"], os.environ | {"JAX_PLATFORMS": platforms}
    done = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="measure this process only")
    if parser.parse_args().alone:
        print(json.dumps(measured()))
        return
    ours, cpu = _on(""), _on("cpu")
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print("| model | runs | µs | on the CPU | ratio | regret | on the CPU |\n" + "| --- " * 7 + "|")
    for row, (cost, regret) in ours.items():
        other, its = cpu[row]
        print(
            f"| {row} | {cost:.3f} | {other:.3f} | {other / cost:.1f} | {regret:.1f} | {its:.1f} |"
        )


if __name__ == "__main__":
    main()
