"""Writes a log as a CSV or Parquet file, from which `read_log` gets it back."""

import csv
import importlib
import os
from collections.abc import Callable
from typing import IO, Any

from ppl_bandits.logs import formulas
from ppl_bandits.logs.log import Log, with_all_rewards
from ppl_bandits.system.files import replacing
from ppl_bandits.system.lazy import pd


def writer_for(path: str | os.PathLike[str]) -> Callable[[Log], None]:
    """Return what writes a log there. A wrong path is refused now, before a long log is read."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be the path of a file, not a {type(path).__name__}.")
    name = os.fspath(path)
    if name.lower().endswith(".csv"):
        write_table = _write_csv
    elif name.lower().endswith((".parquet", ".pq")):
        _arrow()
        write_table = _write_parquet
    else:
        raise ValueError(f"A log's file must end in .csv or .parquet, but got {name!r}.")
    if os.path.isdir(name):
        raise ValueError(f"{name!r} is a folder. Give the path of a file.")

    def write(log: Log) -> None:
        table = with_all_rewards(log)
        try:
            with replacing(path) as file:
                write_table(table, file)
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The log holds {error.object[error.start]!r}, which is no character, so no file "
                "of text can. Find it in agent.log().to_frame(), and retract its decision."
            ) from None

    return write


def _write_csv(table: pd.DataFrame, file: IO[bytes]) -> None:
    # Quotes keep a name's first space, and a line break or a semicolon inside it.
    formulas.guarded(table).to_csv(
        file, index=False, encoding="utf-8", quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )


def _arrow() -> Any:
    try:
        return importlib.import_module("pyarrow")
    except ImportError:
        raise ValueError(
            "A Parquet file needs pyarrow. Install the extra 'parquet' of ppl-bandits, or write a "
            ".csv file."
        ) from None


def _write_parquet(table: pd.DataFrame, file: IO[bytes]) -> None:
    arrow = _arrow()
    table = table.rename(columns=str)
    for name in table.columns[table.dtypes == "object"]:
        try:
            arrow.array(table[name], from_pandas=True)
        except (arrow.ArrowInvalid, arrow.ArrowTypeError, OverflowError):
            # A column has one type, so numbers beside text are written as in a CSV file.
            table[name] = table[name].map(str, na_action="ignore")
    table.to_parquet(file, engine="pyarrow", index=False)
