"""The members of a saved agent's zip, measured before any of them is unpacked.

Deflate packs a thousand equal bytes into one, and a header can claim any size. So nothing here
takes memory on the word of the file alone.
"""

import contextlib
import io
import math
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from ppl_bandits.agent.state.packed_rows import WORD
from ppl_bandits.types import HostArray

UNQUESTIONED = 2**25
"""So many bytes need no justification."""

_PIECE = 2**20  # bytes that are unpacked at a time
_DEFLATE_RATIO = 1032  # the most that the method can reach
_DOCUMENT_RATIO = 256  # at the level of `archive.write`, even one repeated letter reaches only 230
_BYTES_FOR = {b",": 32, b'"': 16, b"[": 64, b"{": 128}
"""About what Python's objects take, for each of these signs outside the document's strings."""
_USUAL_HEADER = 256  # bytes
_FOR_A_TABLE = 2**14
_FOR_A_FIELD = 48

Reading = Callable[[], contextlib.AbstractContextManager[None]]


class Stored:
    """An array of which only the header has been read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, archive: zipfile.ZipFile, name: str, reading: Reading) -> None:
        self._archive = archive
        self._name = name
        self._reading = reading

    def read_header(self, most: int) -> int:
        """Find the shape and the type in a header of at `most` so many bytes. Return its length."""
        entry = self._archive.getinfo(self._name)
        with self._archive.open(entry) as member:
            first_kind = np.lib.format.read_magic(member) == (1, 0)
            digits = member.read(2 if first_kind else 4)
            length = int.from_bytes(digits, "little")
            if length > most:  # it is parsed as Python, at hundreds of bytes for each of its own
                raise ValueError(f"the header of {self._name} is too long")
            header = io.BytesIO(digits + member.read(length))
            self._start = member.tell()
        formats = np.lib.format
        parse = formats.read_array_header_1_0 if first_kind else formats.read_array_header_2_0
        self.shape, self._by_columns, self.dtype = parse(header, max_header_size=most)
        if self.dtype.hasobject:
            raise ValueError(f"{self._name} holds a pickle")
        held = entry.file_size - self._start
        if min(self.shape, default=0) < 0 or self.size * self.dtype.itemsize != held:
            raise ValueError(f"{self._name} does not have the size that its header gives")
        return length

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        """The bytes that it may come to, once it is widened or its empty rows are listed."""
        return math.prod(max(length, 1) for length in self.shape) * max(self.dtype.itemsize, WORD)

    def __len__(self) -> int:
        return self.shape[0]

    def read(self) -> HostArray:
        """Unpack the array. Its checksum is compared when the last byte is read."""
        data = np.empty(self.size * self.dtype.itemsize, np.uint8)
        with self._reading(), self._archive.open(self._name) as member:
            member.read(self._start)
            for start in range(0, len(data), _PIECE):
                piece = data[start : start + _PIECE]
                if member.readinto(piece) < len(piece):  # type: ignore[attr-defined]
                    raise EOFError(f"{self._name} is cut off")
            return np.ndarray(self.shape, self.dtype, data, order="F" if self._by_columns else "C")


class Members:
    """A zip in memory. An error in unpacking one of its arrays is raised under `reading`."""

    def __init__(self, data: bytes, reading: Reading) -> None:
        self.size = len(data)
        self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._reading = reading
        self._arrays: dict[str, Stored] = {}
        entries = self._archive.infolist()
        if sum(entry.compress_size for entry in entries) > self.size:
            raise ValueError("its members overlap")
        for entry in entries:
            # Python unpacks any other method without a limit, however little is asked for.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{entry.filename} is packed by another method than deflate")
            if entry.file_size > _DEFLATE_RATIO * entry.compress_size:
                raise ValueError(f"{entry.filename} claims more bytes than it can hold")

    def document(self, name: str) -> str:
        """Return JSON, unless it would take more memory than any agent's in a file of this size."""
        allowed = UNQUESTIONED + _DOCUMENT_RATIO * self.size
        length = self._archive.getinfo(name).file_size
        with self._archive.open(name) as member:
            if length > allowed or length + _cost_of_values(member) > allowed:
                raise ValueError(f"{name} unpacks to more than an agent in so small a file has")
            member.seek(0)
            # Without a length, Python unpacks it all, whatever size the zip gives for it.
            return member.read(length + 1).decode()

    def resolve(self, entry: dict[str, Any]) -> object:
        """Return the array that an entry of the document names, or else the entry."""
        if entry.keys() != {"$array"}:
            return entry
        name = entry["$array"]
        if name in self._arrays:
            raise ValueError(f"{name} is named twice")
        self._arrays[name] = Stored(self._archive, name, self._reading)
        return self._arrays[name]

    def read_headers(self) -> None:
        """Find the shape and the type of each array that the document names."""
        # Only the table of format 1 has a long header, with a field for each array of the example.
        spare = _FOR_A_TABLE + _FOR_A_FIELD * len(self._archive.infolist())
        for array in self._arrays.values():
            length = array.read_header(_USUAL_HEADER + spare)
            spare -= max(length - _USUAL_HEADER, 0)


def _cost_of_values(member: IO[bytes]) -> int:
    """Return about how many bytes the values of a JSON document take beyond their text."""
    cost = 0
    in_string = False
    escape = b""
    while piece := member.read(_PIECE):
        text = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""  # of the first sign in the next piece
        parts = text.split(b'"')
        outside = b"".join(parts[in_string::2])
        quotes = len(parts) - 1
        cost += quotes * _BYTES_FOR[b'"']
        cost += sum(size * outside.count(sign) for sign, size in _BYTES_FOR.items())
        in_string ^= quotes % 2 == 1
    return cost
