"""What the built site adds to the pages. MkDocs loads it as a hook, and Griffe as an extension."""

import inspect
import itertools
import pathlib
import re
from typing import Any

import equinox as eqx
import griffe

ROOT = pathlib.Path(__file__).parents[1]
_MADE_BY_THE_LIBRARY = {
    "Calibration",
    "Comparison",
    "Log",
    "Model",
    "ModelCheck",
    "Posterior",
    "Replay",
    "Result",
    "Values",
}


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Show each example's code in the gallery."""

    def with_code(entry: re.Match[str]) -> str:
        path = entry[1].removesuffix(".py").replace(".", "/") + ".py"
        code = f"````python\n{(ROOT / path).read_text('utf-8')}````"
        return (
            f'{entry[0]}\n\n<details markdown="1"><summary>{path}</summary>\n\n{code}\n\n</details>'
        )

    if page.file.src_uri != "gallery.md":
        return markdown
    return re.sub(r"`(?:python -m|ppl-bandits serve) (examples\S+)`.*", with_code, markdown)


class Signatures(griffe.Extension):
    """Shows each class with the arguments that a user gives it."""

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Add the `__init__` that Equinox makes, or hide one that users never call."""
        if cls.name in _MADE_BY_THE_LIBRARY:
            cls.set_member("__init__", griffe.Function("__init__"))
        elif "__init__" not in cls.members and cls.parent.is_module:
            _add_fields(cls)
        _join_parameters(cls)

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Tidy the list of parameters."""
        _join_parameters(func)


def _add_fields(cls: griffe.Class) -> None:
    made = griffe.dynamic_import(cls.path)
    if not (isinstance(made, type) and issubclass(made, eqx.Module)):
        return
    parameters = [griffe.Parameter("self")]
    for name, own in inspect.signature(made).parameters.items():
        if not name.startswith("_"):
            shown = "Auto()" if name == "inference" else repr(own.default)
            default = None if own.default is own.empty else shown
            kind = griffe.ParameterKind(own.kind.description)
            parameters.append(griffe.Parameter(name, kind=kind, default=default))
            cls.members.pop(name, None)
    cls.set_member(
        "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
    )


def _join_parameters(item: griffe.Object) -> None:
    """Keep `a, b` as one entry. Griffe would split it, and give `b` the default of `a`."""
    if item.docstring is None or item.name.startswith("_"):
        return
    for section in item.docstring.parsed:
        if section.kind is griffe.DocstringSectionKind.parameters:
            entries = itertools.groupby(section.value, lambda entry: entry.description)
            section.value = [
                griffe.DocstringParameter(", ".join(x.name for x in own), description=text)
                for text, own in entries
            ]
