"""Reads additions to rewards of several parts. A part that one leaves out becomes NaN."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl_bandits.inputs.columns import count_rows, encode
from ppl_bandits.inputs.containers import is_list_like, listed
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns


def completed(rewards: Columns, form: Columns) -> Columns:
    """Give encoded additions the parts of the model's reward that all of them lack."""
    if not (isinstance(rewards, dict) and isinstance(form, dict) and rewards):
        return rewards
    count = count_rows(rewards=rewards)
    return {name: np.full((count, *x.shape[1:]), np.nan) for name, x in form.items()} | rewards


def are_uneven(rewards: object, form: Columns | None) -> bool:
    """Tell whether rewards are rows that name their parts, and not all the same ones."""
    rows = isinstance(rewards, list | tuple | np.ndarray | pd.Series) and is_list_like(rewards)
    if not (rows and isinstance(form, dict)):
        return False
    each: Any = rewards
    named = all(isinstance(row, Mapping | pd.Series) for row in each)
    return named and len({frozenset(row.keys()) for row in each}) > 1


def of_uneven(rewards: object) -> Columns:
    """Encode such rows."""
    rows = [dict(row) for row in listed("rewards", rewards, None)]
    if not all(rows):
        raise ValueError(
            f"Row {rows.index({})} of the rewards is empty, so it adds nothing. Leave it out."
        )
    # Zeros stand in while the rows are checked, so that an error gives the caller's row number.
    parts = {name: value for row in rows for name, value in row.items()}
    zeros = {name: np.zeros(np.shape(value), int).tolist() for name, value in parts.items()}
    table = encode("reward", [zeros | row for row in rows], None)
    for name, column in table.items():
        table[name] = column.astype(float)
        table[name][[name not in row for row in rows]] = np.nan
    encoded: Columns = table
    return encoded
