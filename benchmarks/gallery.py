"""Runs examples in fresh processes, prints how long each takes, and keeps their pictures."""

import argparse
import pathlib
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parents[1]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="+", help="names such as models.hurdle_revenue")
    parser.add_argument("--quick", action="store_true", help="run the small versions")
    parser.add_argument("--output", default="output", help="folder for the pictures")
    options = parser.parse_args()
    for name in options.examples:
        command = [sys.executable, "-m", f"examples.{name}", "--output", options.output]
        began = time.perf_counter()
        subprocess.run(command + ["--quick"] * options.quick, cwd=ROOT, check=True)
        print(f"| {name} | {time.perf_counter() - began:.0f} s |", flush=True)
