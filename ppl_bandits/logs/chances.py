"""Reads from a log's column the chance of every arm that each row could have played."""

import json
import numbers
from collections.abc import Mapping

import numpy as np

from ppl_bandits.inputs.names import Places
from ppl_bandits.logs import cells
from ppl_bandits.logs.log import Offers
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Floats, Integers, Name

_ROUNDING = 0.01
_FORM = 'it must give arms chances that add up to 1, as {"a": 0.9, "b": 0.1} does. Correct it.'


def read_chances(
    column: pd.Series,
    arms: list[Name],
    chosen: Integers,
    offers: Offers,
    propensity: Floats | None,
) -> tuple[Floats, Floats]:
    """Return the chances `[rows, candidates]`, and the propensities, which they give if need be.

    An arm that the log lacks is passed over, since a part of a log may never have played it.
    """
    rows = [_chances_in(cell) for cell in column.tolist()]
    if not all(rows):
        cells.refuse(column, [not row for row in rows], _FORM)
    names = list(dict.fromkeys(name for row in rows for name in row))
    arm_of = dict(zip(names, Places.of(arms).find_written(names), strict=True))
    owner = np.arange(len(rows)).repeat([len(row) for row in rows])
    arm = np.array([arm_of[name] for row in rows for name in row])
    chance = np.array([x for row in rows for x in row.values()])
    known = (arm >= 0) & (chance > 0)
    owner = owner[known]
    table = np.zeros((len(rows), offers.arm.shape[1]))
    if len(owner):
        place = Offers(offers.pool[owner], offers.arm, offers.eligible).places(arm[known])
        if (place < 0).any():
            fault = "it gives a chance to an arm that was not eligible. Correct one of the two."
            cells.refuse(column, np.arange(len(rows)) == owner[place.argmin()], fault)
        table[owner, place] = chance[known]
    played = table[np.arange(len(rows)), offers.places(chosen)]
    if not played.all():
        cells.refuse(column, played == 0, "it gives no chance to the row's arm. Correct it.")
    if propensity is None:
        return table, played
    if (bad := np.abs(played - propensity) > _ROUNDING).any():
        cells.refuse(column, bad, "it does not agree with the row's propensity. Correct one.")
    return table, propensity


def _chances_in(cell: object) -> dict[Name, float]:
    """Return a cell's chances by arm, or none if it holds anything else."""
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except ValueError:
            return {}
    if not isinstance(cell, Mapping):
        return {}
    # Parquet gives every row all the keys, with None where it had no such key.
    given = {name: x for name, x in cell.items() if x is not None}
    if not all(isinstance(x, numbers.Real) and 0 <= float(x) <= 1 for x in given.values()):
        return {}
    if abs(sum(given.values()) - 1) > _ROUNDING * max(len(given) / 2, 1):
        return {}
    return {name: float(x) for name, x in given.items()}
