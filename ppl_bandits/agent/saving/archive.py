"""The container of a saved agent: a zip of one JSON document and NumPy arrays, with no pickle."""

import contextlib
import functools
import io
import itertools
import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from ppl_bandits.agent.saving.members import Members
from ppl_bandits.agent.state.packed_rows import WORD, as_words
from ppl_bandits.system.files import replacing
from ppl_bandits.types import HostArray

FilePath = str | os.PathLike[str]
Saved = dict[str, Any]
"""Plain values and arrays by key. What has been read may be of any type until it is checked."""
FORMAT = "ppl_bandits.Agent"
VERSION = 3
_DOCUMENT = "agent.json"


def as_pairs(inputs: object) -> object:
    """Write a table as pairs, since JSON would turn a column's name into text."""
    return list(inputs.items()) if isinstance(inputs, dict) else inputs


def as_table(pairs: Any) -> Any:
    """Undo `as_pairs`."""
    return dict(pairs) if isinstance(pairs, list) else pairs


def ragged_out(parts: Sequence[bytes]) -> dict[str, HostArray]:
    """Write runs of words as one array, with their sizes."""
    sizes = np.fromiter(map(len, parts), int, len(parts)) // WORD
    return {"sizes": sizes, "words": as_words(b"".join(parts))}


def ragged_in(saved: dict[str, HostArray]) -> list[bytes]:
    """Undo `ragged_out`."""
    whole = saved["words"].tobytes()
    sizes = saved["sizes"]
    require((sizes >= 0).all() and WORD * sizes.sum() == len(whole), "some rows are cut off")
    ends = (WORD * sizes.cumsum()).tolist()
    return [whole[start:stop] for start, stop in itertools.pairwise([0, *ends])]


def require(holds: object, fault: str) -> None:
    """Raise unless something holds of what was saved."""
    if not holds:
        raise ValueError(fault)


def _split(content: object) -> tuple[str, list[HostArray]]:
    """Return JSON, and the arrays that it names."""
    arrays: list[HostArray] = []

    def refer(array: object) -> dict[str, str]:
        arrays.append(np.asarray(array))
        return {"$array": f"{len(arrays) - 1}.npy"}

    return json.dumps(content, default=refer), arrays


def dumps(content: object) -> bytes:
    """Return plain values and arrays for a database: a line of JSON, and then each `.npy` file."""
    document, arrays = _split(content)
    file = io.BytesIO()
    file.write(f"{document}\n".encode())
    for array in arrays:
        np.save(file, array, allow_pickle=False)
    return file.getvalue()


def loads(data: bytes) -> Any:
    """Undo `dumps`."""
    file = io.BytesIO(data)
    return json.loads(
        file.readline(), object_hook=lambda x: _array(file) if x.keys() == {"$array"} else x
    )


def _array(file: IO[bytes]) -> HostArray:
    return np.lib.format.read_array(file, allow_pickle=False, max_header_size=2**24)


def write(path: FilePath, content: dict[str, object]) -> None:
    """Write plain values and arrays. The file at `path` is replaced whole or not at all."""
    document, arrays = _split({"format": FORMAT, "version": VERSION} | content)
    with (
        replacing(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(_DOCUMENT, document)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: FilePath) -> tuple[Saved, int]:
    """Return what `write` wrote and the file's size, and refuse a damaged file or a newer format.

    Each array is still a `Stored`, so that it can be refused before it takes any memory.
    """
    with open(path, "rb") as file, _reading(path):
        require(zipfile.is_zipfile(file), "it is no whole zip")
        file.seek(0)
        # A copy stays readable after the file has been closed, or replaced by the next save.
        members = Members(file.read(), functools.partial(_reading, path))
        document = members.document(_DOCUMENT)
        content: Saved = json.loads(document, object_hook=members.resolve)
        if content["format"] != FORMAT:
            raise KeyError(FORMAT)
        if content["version"] < 1:
            raise KeyError("version")
        if content["version"] <= VERSION:
            members.read_headers()
            return content, members.size
    raise ValueError(
        f"{path} has format version {content['version']}, newer than this release's {VERSION}. "
        "Upgrade ppl_bandits to load it."
    )


_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
    SyntaxError,  # this and the next come from the header of an array
    tokenize.TokenError,
)


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise damaged(path, error) from error


def damaged(path: object, error: Exception) -> ValueError:
    """Return the error for a file that cannot be understood."""
    return ValueError(
        f"{path} is damaged, or is not a saved agent ({error!r}). Load an earlier copy."
    )
