"""Runs the code of the manual's pages.

`python tests/support/pages.py PAGE...` rewrites the outputs and the pictures that those pages show.
"""

import contextlib
import io
import pathlib
import re
import shutil
import sys
import tempfile

ROOT = pathlib.Path(__file__).parents[2]
ALL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG = (
    "comparison",
    "data",
    "decisions",
    "experiments",
    "recommendations",
    "simulation",
    "text-columns",
    "tutorial",
)
"""The pages that `make verify` runs in place of `make test`. CI runs them too."""
SLOW = ("README", "recommendations", "tutorial")
"""The pages that compute for long enough to be worth optimised code."""
_BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n(\n```text\n(?P<output>.*?)^```\n)?", re.S | re.M
)
_DECIMAL = re.compile(r"-?\d+\.(\d+)")


def blocks(page):
    return list(_BLOCK.finditer(page.read_text("utf-8")))


def run(page):
    """Run a page's blocks in order, and yield each with what it printed."""
    scope = {"__name__": "__main__"}
    for block in blocks(page):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block["code"], "<your code>", "exec"), scope)
        yield block, printed.getvalue()


def agree(shown, printed):
    """Rounding differs between machines, so a decimal may be off by one in its last place."""
    words = ["".join(_DECIMAL.sub("#", text).split()) for text in (shown, printed)]
    pairs = zip(_DECIMAL.finditer(shown), _DECIMAL.finditer(printed), strict=False)
    return words[0] == words[1] and all(
        abs(float(a[0]) - float(b[0])) < 1.5 * 10 ** -max(len(a[1]), len(b[1])) for a, b in pairs
    )


def rewrite(page):
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block, printed in reversed(list(run(page))):
            lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
            new = f"```python\n{block['code']}```\n" + (lines and f"\n```text\n{lines}```\n")
            text = text[: block.start()] + new + text[block.end() :]
        for picture in (page.parent / path for path in re.findall(r"!\[.*?\]\((.*?)\)", text)):
            if pathlib.Path(picture.name).exists():
                picture.parent.mkdir(exist_ok=True)
                shutil.copy(picture.name, picture)
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        rewrite(pathlib.Path(path).resolve())
