"""Finds the wanted columns in a table, wherever its header is and however it is split."""

import contextlib
import csv
import gzip
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ppl_bandits.inputs.names import loose
from ppl_bandits.logs.formulas import restored_cells, restored_header
from ppl_bandits.system.lazy import pd

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_CHUNK_ROWS = 100_000
_DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def _places(header: Sequence[Hashable], wanted: list[Hashable]) -> list[int]:
    """Match names exactly if possible, and else whatever their case, spaces and dashes."""
    places = []
    for name in wanted:
        found = [i for i, cell in enumerate(header) if cell == name]
        if not found:
            found = [i for i, cell in enumerate(header) if loose(cell) == loose(name)]
        if len(found) != 1:
            fault = "no column" if not found else f"{len(found)} columns"
            raise ValueError(
                f"The table has {fault} named {name!r}. Its columns are {list(header)[:30]}. "
                "Pass the name of exactly one."
            )
        places += found
    return places


def _present(
    header: Sequence[Hashable], wanted: list[Hashable], optional: list[Hashable]
) -> list[Hashable]:
    spelt = list(map(loose, header))
    single = (x for x in optional if list(header).count(x) == 1 or spelt.count(loose(x)) == 1)
    return [*wanted, *(name for name in single if name not in wanted)]


class Found(NamedTuple):
    """What was read of a table."""

    table: pd.DataFrame
    """The wanted columns, indexed by what errors call each row."""
    separator: str | None
    """That of a file of text."""
    header: Sequence[Hashable]
    """The names of all its columns."""


def read_columns(
    source: object, wanted: list[Hashable], optional: list[Hashable], encoding: str
) -> Found:
    """Read the `wanted` columns, and any `optional` ones. Rows that are all empty are left out."""
    if isinstance(source, pd.DataFrame):
        table = source.dropna(how="all")
    elif not isinstance(source, str | os.PathLike):
        raise ValueError(f"Pass a table or the path of a file, not a {type(source).__name__}.")
    elif not os.path.exists(source):
        raise FileNotFoundError(f"There is no file {os.fspath(source)!r}.")
    elif os.fspath(source).lower().rstrip("/").endswith((".parquet", ".pq")):
        table = _read_parquet(os.fspath(source)).dropna(how="all")
    else:
        try:
            return _read_text(os.fspath(source), wanted, optional, encoding)
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{source} is not text in {encoding}. Save it as CSV in UTF-8, or pass encoding=, "
                "such as 'cp1252' or 'utf-16'."
            ) from error
        except (*_DAMAGE, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
            raise ValueError(f"{source} is not a whole table: {error}") from error
    header = restored_header(list(table.columns))
    wanted = _present(header, wanted, optional)
    table = table.iloc[:, _places(header, wanted)].set_axis(wanted, axis=1)
    return Found(restored_cells(table, header), None, header)


def _read_parquet(path: str) -> pd.DataFrame:
    """Read a file with its categoricals of numbers, which pandas would make plain numbers."""
    table = pd.read_parquet(path)
    if (arrow := sys.modules.get("pyarrow.parquet")) is None:  # another engine has read it
        return table
    for column in (arrow.ParquetDataset(path).schema.pandas_metadata or {}).get("columns", ()):
        unordered = column["pandas_type"] == "categorical" and not column["metadata"]["ordered"]
        if unordered and column["name"] in table:
            table[column["name"]] = table[column["name"]].astype("category")
    return table


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]


def _find_header(lines: list[str], wanted: list[Hashable]) -> _Header:
    """Return the first line, split in any way, that holds the most of the wanted names."""
    candidates = []
    for separator in _SEPARATORS:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # at a very long cell, which lies below the header
            for line, cells in enumerate(rows):
                candidates.append(_Header(line, separator, cells))
    if not candidates:
        raise pd.errors.EmptyDataError("it is empty.")
    names = set(map(loose, wanted))

    def merit(header: _Header) -> tuple[int, bool]:
        found = names.intersection(map(loose, header.cells))
        return len(found), len(header.cells) > 1

    return max(sorted(candidates), key=merit)


def _read_text(path: str, wanted: list[Hashable], optional: list[Hashable], encoding: str) -> Found:
    as_text: dict[str, Any] = {
        "header": None,
        "dtype": str,
        "na_filter": False,
        "encoding": encoding,
        "skip_blank_lines": False,
    }
    lines = pd.read_csv(
        path,
        sep="\x1f",
        names=[0],
        usecols=[0],
        quoting=csv.QUOTE_NONE,
        nrows=_HEADER_WITHIN,
        **as_text,
    )[0]
    skipped, separator, written = _find_header(lines.tolist(), wanted)
    header = restored_header(written)
    wanted = _present(header, wanted, optional)
    places = _places(header, wanted)
    # A program that quotes every name also escapes the quotes in its cells, so none is stray.
    is_all_quoted = lines[skipped].count(f'"{separator}"') == len(header) - 1
    parts = []
    # Reading the header as a row, with a spare column, exposes any row that is too long.
    with pd.read_csv(
        path,
        sep=separator,
        skiprows=skipped,
        names=range(len(header) + 1),
        skipinitialspace=True,
        chunksize=_CHUNK_ROWS,
        **as_text,
    ) as chunks:
        for chunk in chunks:
            chunk.index += skipped + 1
            surplus = chunk[len(header)].str.strip() != ""
            if surplus.any():
                raise ValueError(
                    f"Row {surplus.idxmax()} has more cells than the header. Put quotes around "
                    f"any value that holds {separator!r}."
                )
            if not is_all_quoted:
                _check_quotes(chunk, separator)
            unsure = chunk[chunk[places[0]].str.strip() == ""]
            empty = unsure.index[(unsure.map(str.strip) == "").all(axis=1)]
            parts.append(chunk.drop(empty)[places])
    table = restored_cells(pd.concat(parts), header)
    if list(map(loose, table.iloc[:1].to_numpy().ravel())) != list(map(loose, wanted)):
        raise pd.errors.ParserError("the lines above its header have stray quotes. Delete them.")
    return Found(table.iloc[1:].set_axis(wanted, axis=1), separator, header)


def _check_quotes(chunk: pd.DataFrame, separator: str) -> None:
    """Refuse a cell that holds a line break and a whole row's worth of separators."""
    for _, column in chunk.items():
        if "\n" in "".join(column.tolist()):
            broken = column[column.str.contains("\n")]
            long = broken.str.count(re.escape(separator)) >= chunk.shape[1] - 2
            if long.any():
                raise ValueError(
                    f"Row {long.idxmax()} has a quoted cell that runs on over what look like "
                    "other rows. Remove the stray quote, or if it is meant, pass a DataFrame."
                )
