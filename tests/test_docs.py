"""The code in the README and the docs runs, page by page."""

import pathlib
import re

import pytest

import ppl_bandits as pb

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), str(page), "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    modules = pb.envs, pb.extend, pb.models, pb.plots, pb.predictors, pb.sets
    names = [f"pb.{name}" for name in pb.__all__] + [n for m in modules for n in m.__all__]
    for kind in (pb.Agent, pb.Calibration, pb.Log, pb.Posterior, pb.Replay, pb.Result):
        names += [name for name in dir(kind) if not name.startswith("_")]
    assert [name for name in names if f"`{name}`" not in text] == []
