"""Feature hashing."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl_bandits.inputs.containers import DataLike, is_list_like
from ppl_bandits.inputs.labels import aligned
from ppl_bandits.system.arguments import check_integer
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Integers


def hash_features(
    table: DataLike,
    terms: Sequence[str | Sequence[str]],
    num_weights: int = 2**24,
) -> Integers:
    """Turn categorical columns into indices `[rows, terms]`, for `w[features].sum(-1)`.

    An index is the 64-bit BLAKE2b hash of the term's column names and values as text, modulo
    `num_weights`. It is the same in every process and release. 7, 7.0 and "7" hash alike, as do
    True and 1. A missing value is a category of its own.

    Parameters
    ----------
    table
        A pandas, Polars or Arrow table, or a dict of columns in which a single value stands for
        all rows.
    terms
        Each is a column, a tuple of columns for their conjunction, or `()` for a bias.
    num_weights
        The indices run from 0 to `num_weights - 1`.

    Returns
    -------
    numpy.ndarray
        Integer indices `[rows, terms]`.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> ads = {"ad": ["shoes", "hats"], "site": "news"}
    >>> pb.hash_features(ads, [(), "ad", ("ad", "site")]).shape
    (2, 3)
    """
    size = check_integer("num_weights", num_weights)
    frame = _frame(table)
    if isinstance(terms, str) or not len(terms):
        raise ValueError(f"terms must be a list such as ['ad', ('ad', 'site')], but got {terms!r}.")
    indices = []
    for term in terms:
        names: Any = term if is_list_like(term) else [term]
        indices.append(_indices(frame, sorted(names, key=str), size))
    return np.stack(indices, -1)


def _indices(frame: pd.DataFrame, names: list[str], size: int) -> Integers:
    """Return each row's index for a conjunction of columns, hashing each distinct row once."""
    row_code = np.zeros(len(frame), np.int64)
    columns = []
    for name in names:
        if list(frame.columns).count(name) != 1:
            raise ValueError(f"The table needs one column {name!r}, but has {list(frame.columns)}.")
        try:
            codes, values = pd.factorize(frame[name], use_na_sentinel=False)
        except TypeError as error:
            raise ValueError(
                f"The column {name!r} holds lists or arrays. Give each cell one number or text."
            ) from error
        texts = [_text(value) for value in values.tolist()]
        columns.append((str(name), codes, texts))
        row_code, _ = pd.factorize(row_code * len(values) + codes)
    _, first_rows = np.unique(row_code, return_index=True)
    distinct = []
    for row in first_rows:
        key = [[name, texts[codes[row]]] for name, codes, texts in columns]
        distinct.append(_hash(key) % size)
    return np.array(distinct, np.int64)[row_code]


def _frame(table: object) -> pd.DataFrame:
    table = aligned(table=table)["table"]
    if not isinstance(table, Mapping):
        return pd.DataFrame(table)
    if not any(map(is_list_like, table.values())):
        return pd.DataFrame([table])
    # As objects, long ids are not rounded to floats by a missing value beside them.
    return pd.DataFrame(dict(table), dtype=object)


def _text(value: object) -> str | None:
    if pd.isna(value):
        return None
    if isinstance(value, bool | np.bool_ | float | np.floating):
        value = int(value) if float(value).is_integer() else float(value)
    return str(value)


def _hash(key: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(key).encode(), digest_size=8).digest(), "big")
