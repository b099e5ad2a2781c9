"""Orders the unknowns of a sparse linear system, by nested dissection (George, 1973).

A *clique* is a set of unknowns that one term of the density reads together. Removing a few unknowns
splits the rest into pieces that no clique joins, and so on within each piece. That gives a forest
in which every clique lies on one path from a root. A path is short: one block where blocks share a
few unknowns, and the logarithm of the length in a random walk.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ppl_bandits.types import HostArray, Integers

Pattern = Any
"""A SciPy CSR array of booleans."""

_LONG = 16  # a piece that is so many times as long as it is wide is a band


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """A forest of unknowns, under a `border` of those that any clique may hold."""

    border: Integers
    depth: Integers
    """Each unknown's distance from its root. It is -1 in the border, and for the padding."""
    paths: Integers
    """Each unknown's ancestors from the root down, and itself, as `[size + 1, height]`.

    The number `size` pads the paths, and has an empty one of its own.
    """
    rounds: Integers
    """The forest's unknowns in padded groups of equal depth, from the deepest to the roots."""
    widest: int
    """The most unknowns of the forest in one clique."""
    banded: bool
    """Whether some piece is long and thin, as a random walk is."""

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return len(self.paths) - 1

    @property
    def height(self) -> int:
        """The length of the longest path."""
        return int(self.paths.shape[1])

    @property
    def start(self) -> int:
        """The first column of the path, in a vector of a constant, the border and a path."""
        return 1 + len(self.border)

    @property
    def width(self) -> int:
        """The length of such a vector."""
        return self.start + self.height

    def columns(self) -> Integers:
        """Return each unknown's column in such a vector."""
        columns: Integers = self.start + self.depth[:-1]
        columns[self.border] = np.arange(1, self.start)
        return columns

    def childless(self) -> HostArray:
        """Mark the unknowns of the forest that lie on no path but their own."""
        marks: HostArray = (self.depth >= 0) & (np.bincount(self.paths.ravel()) == 1)
        return marks

    def deepest(self, cliques: Pattern) -> Integers:
        """Return the unknown of each clique whose path holds all the others, or the padding."""
        entries = cliques.tocoo()
        order = np.argsort(self.depth[entries.col], kind="stable")
        order = order[self.depth[entries.col[order]] >= 0]
        leaves = np.full(cliques.shape[0], self.size, np.int32)
        leaves[entries.row[order]] = entries.col[order]  # the last to be written stays
        return leaves


class _Cut(NamedTuple):
    """How to split each connected piece of the unknowns that are left."""

    piece: Integers
    removed: HostArray
    shared: HostArray
    """Hubs of a piece that holds most of the unknowns."""
    banded: bool


def dissect(cliques: Pattern, shared: HostArray, max_border: int, max_height: int) -> Tree | None:
    """Return a tree for `[cliques, unknowns]`, or None if none is found within the limits.

    The unknowns marked as `shared` go into the border.
    """
    size = cliques.shape[1]
    border = shared.copy()
    depth = np.full(size + 1, -1, np.int32)
    parent = np.full(size + 1, size, np.int32)
    left = np.flatnonzero(~border)
    banded = False
    while len(left) and border.sum() <= max_border and depth.max() < max_height:
        cut = _cut(cliques[:, left])
        if cut.shared.any() and depth.max() < 0:
            border[left[cut.shared]] = True
            left = left[~cut.shared]
            continue
        banded |= cut.banded
        last = _chain(left[cut.removed], cut.piece[cut.removed], parent, depth)
        left = left[~cut.removed]
        parent[left] = last[cut.piece[~cut.removed]]
    if len(left) or not 0 <= depth.max() < max_height:
        return None
    widest = int((cliques @ (depth[:-1] >= 0).astype(int)).max())
    paths = _paths(parent, depth)
    return Tree(np.flatnonzero(border), depth, paths, _rounds(depth), widest, banded)


def _cut(cliques: Pattern) -> _Cut:
    """Remove from each piece its hubs, or the middle layer of a search from one end."""
    size = cliques.shape[1]
    cliques = cliques[np.diff(cliques.indptr) > 1]
    # The graph's vertices are the unknowns and then the cliques.
    graph = sparse.block_array([[None, cliques.T], [cliques, None]], format="csr")
    piece = csgraph.connected_components(graph, directed=False)[1][:size].astype(np.int64)
    members = np.bincount(piece)
    degree = np.diff(graph.indptr)[:size]
    highest = degree[_largest(degree, piece)]
    usual = np.bincount(piece, degree) / members
    hub = (degree > 2 * usual[piece]) & (2 * degree >= highest[piece])
    hubs = np.bincount(piece, hub)
    by_hubs = (hubs > 0) & (hubs**2 <= members)
    middle = np.ones(size, bool)
    banded = False
    searched = ~by_hubs & (members > 1)
    if searched.any():
        layer = _layers(graph, piece, searched)
        order = np.lexsort((layer, piece))
        median = order[np.cumsum(members) - (members + 1) // 2]
        middle = layer == layer[median][piece]
        across = np.bincount(piece, middle)
        by_hubs |= (hubs > 0) & (hubs <= across)
        banded = bool((~by_hubs & (members >= _LONG * across)).any())
    dominant = by_hubs & (2 * members > size)
    return _Cut(piece, np.where(by_hubs[piece], hub, middle), hub & dominant[piece], banded)


def _largest(values: HostArray, piece: Integers) -> Integers:
    """Return the member of each piece that has the largest value."""
    ends: Integers = np.lexsort((values, piece))[np.cumsum(np.bincount(piece)) - 1]
    return ends


def _layers(graph: Pattern, piece: Integers, searched: HostArray) -> HostArray:
    """Return each unknown's distance from a far end of its piece, where that is `searched`."""
    distance: HostArray = np.zeros(len(piece))
    for _ in range(2):  # what lies furthest from any start is near an end
        ends = _largest(distance, piece)[searched]
        found = csgraph.dijkstra(graph, indices=ends, unweighted=True, min_only=True)
        distance = found[: len(piece)]
    return distance


def _chain(removed: Integers, piece: Integers, parent: Integers, depth: Integers) -> Integers:
    """Hang what is removed from each piece in a line under its parent, and return the ends."""
    order = np.argsort(piece, kind="stable")
    removed = removed[order]
    counts = np.bincount(piece)
    ends = np.cumsum(counts)
    place = np.arange(len(removed)) - np.repeat(ends - counts, counts)
    depth[removed] = depth[parent[removed]] + 1 + place
    parent[removed] = np.where(place > 0, np.roll(removed, 1), parent[removed])
    last: Integers = removed[ends - 1]
    return last


def _paths(parent: Integers, depth: Integers) -> Integers:
    size = len(parent) - 1
    paths = np.full((size + 1, depth.max() + 1), size, np.int32)
    for level in range(paths.shape[1]):
        own = np.flatnonzero(depth == level)
        paths[own] = paths[parent[own]]
        paths[own, level] = own
    return paths


def _rounds(depth: Integers) -> Integers:
    size = len(depth) - 1
    levels = [np.flatnonzero(depth == level) for level in range(depth.max(), -1, -1)]
    # At most a third of the places are padding, and there are at most three rounds to a level.
    width = -(-sum(map(len, levels)) // (2 * len(levels)))
    padded = [np.pad(own, (0, -len(own) % width), constant_values=size) for own in levels]
    return np.concatenate(padded).reshape(-1, width).astype(np.int32)
