"""What all plots share."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ppl_bandits.system.lazy import pd

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.container import Container
    from matplotlib.figure import Figure


def canvas(ax: "Axes | None") -> tuple["Figure", "Axes"]:
    """Return the user's axes with their figure, or new ones."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def panels(count: int, columns: int = 3, height: float = 2.6) -> tuple["Figure", list["Axes"]]:
    """Return a new figure with `count` axes in a grid."""
    import matplotlib.pyplot as plt

    columns = min(columns, count)
    rows = math.ceil(count / columns)
    size = max(3.4 * columns, 5.5), height * rows + 0.8
    figure = plt.figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


MAX_ARMS = 25
"""The most arms that are given to `arm_intervals`."""
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Options that keep a user's text from being read as mathtext."""


def check_type(given: object, kind: type, maker: str) -> None:
    """Raise unless `given` is what the function `maker` returns."""
    if not isinstance(given, kind):
        raise ValueError(f"Pass the result of {maker}, not a {type(given).__name__}.")


def style(number: int) -> dict[str, Any]:
    """Return the colour of series `number`, and a dash that tells it apart once colours repeat."""
    dashes = ("-", "--", ":", "-.")
    lap, colour = divmod(number, 10)
    return {"color": f"C{colour}", "linestyle": dashes[lap % len(dashes)]}


def banded_line(
    ax: "Axes", x: ArrayLike, y: ArrayLike, low: ArrayLike, high: ArrayLike, **look: Any
) -> "Artist":
    """Draw a line over a band of its colour, and return the line."""
    (line,) = ax.plot(x, y, **look)
    ax.fill_between(x, low, high, color=look["color"], alpha=0.2, linewidth=0)
    return line


def arm_intervals(
    table: pd.DataFrame, *, middle: str, low: str, high: str, chance: str, mark_zero: bool = False
) -> tuple["Figure", "Axes", "Axes"]:
    """Draw some columns of an agent's summary: an interval for each arm, and a chance beside it."""
    figure, (intervals, chances) = panels(2, height=1 + 0.28 * len(table))
    places = -np.arange(len(table))
    if mark_zero:
        intervals.axvline(0, color="0.6", linewidth=0.8)
    intervals.hlines(places, table[low], table[high])
    intervals.plot(table[middle], places, "o")
    names = [f"{arm} (n = {count:,})" for arm, count in table["count"].items()]
    intervals.set_yticks(places, names, **AS_TYPED)
    chances.barh(places, table[chance], height=0.6)
    chances.set(xlim=(0, 1), yticks=[])
    for ax in (intervals, chances):
        ax.set_ylim(0.4 - len(table), 0.6)
    return figure, intervals, chances


def legend(
    ax: "Axes | Figure", handles: "Mapping[str, Artist | Container]", **options: Any
) -> None:
    """Add a legend that shows users' names as typed, with no mathtext and none left out."""
    artists = cast("list[Artist]", list(handles.values()))  # a legend takes containers too
    box = ax.legend(artists, ["name"] * len(handles), frameon=False, **options)
    for text, name in zip(box.get_texts(), handles, strict=True):
        text.set(text=str(name), **AS_TYPED)
