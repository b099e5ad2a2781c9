"""A bot clicks on the worst banner for a day. The operator pauses, retracts and resumes."""

import contextlib
import pathlib
import sqlite3
import tempfile

import numpy as np
import pandas as pd

import ppl_bandits as pb
from examples import running

POLICY = pb.Thompson(pb.models.bernoulli, floor=0.1)
RATES = {"control": 0.05, "bold": 0.07, "blinking": 0.03}
DAYS = pd.date_range("2026-03-01", periods=10)
BOT_DAY = 3
VISITORS = 2048
BY_DAY = """
SELECT date(time, 'unixepoch') AS day, avg(reward) AS rate
FROM ppl_bandits_log WHERE experiment = 'banner' AND arm = 'blinking' GROUP BY day
"""


def serve(worker: pb.Agent, day: int, rng: np.random.Generator) -> None:
    """Show a day's banners, and report the clicks."""
    shown = worker.choose_many(count=VISITORS, time=DAYS[day])
    rates = RATES | {"blinking": 0.9} if day == BOT_DAY else RATES
    worker.observe_many(shown["id"], rng.random(VISITORS) < shown["arm"].map(rates))


def main(arguments: list[str] | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the summary before the operator steps in, and at the end."""
    options = running.parser(__doc__).parse_args(arguments)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        store = pathlib.Path(folder) / "bandits.db"
        worker = pb.Agent(POLICY, list(RATES), seed=0, store=store, name="banner")
        operator = pb.Agent(POLICY, store=store, name="banner")
        with worker, operator:
            for day in range(BOT_DAY + 1):
                serve(worker, day, rng)
            misled = operator.summary()
            print(misled.round(3).to_string())

            operator.pause("control")
            serve(worker, BOT_DAY + 1, rng)
            with contextlib.closing(sqlite3.connect(store)) as database:
                print(pd.read_sql(BY_DAY, database).round(2).to_string(index=False))
            count = operator.retract(between=(DAYS[BOT_DAY], DAYS[BOT_DAY + 1]))
            print(f"Retracted {count:,} decisions.")
            operator.resume()

            for day in range(BOT_DAY + 2, len(DAYS)):
                serve(worker, day, rng)
            mended = operator.summary()
            print(mended.round(3).to_string())
            running.save(pb.plots.history(operator), options, "incident")
    return misled, mended


if __name__ == "__main__":
    main()
