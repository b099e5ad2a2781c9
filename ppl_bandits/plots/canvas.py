"""What all plots share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def canvas(ax: "Axes | None") -> tuple["Figure", "Axes"]:
    """Return the user's axes with their figure, or new ones."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(7, 4.2), layout="constrained")[1]
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def style(number: int) -> dict[str, Any]:
    """Return the colour of series `number`, and a dash that tells it apart once colours repeat."""
    return {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


def legend(ax: "Axes", handles: dict[str, Any]) -> None:
    """Add a legend that shows users' names as typed, with no mathtext and none left out."""
    box = ax.legend(handles.values(), ["name"] * len(handles), frameon=False)
    for text, name in zip(box.get_texts(), handles, strict=True):
        text.set(text=name, parse_math=False, usetex=False)
