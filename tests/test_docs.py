"""The code in the README and the manual runs, and prints what the pages show."""

import json
import re
import shlex
import socket
import subprocess

import pages
import pytest
import served

import ppl_bandits as pb


def case(page):
    slow = page.stem in pages.SLOW
    marks = [pytest.mark.slow] * slow + [pytest.mark.both_stacks] * (page.name == "README.md")
    marks += [pytest.mark.verify] * (page.stem in pages.LONG)
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in pages.ALL if pages.blocks(page)])
def test_the_code_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block, printed in pages.run(page):
        assert pages.agree(block["output"] or "", printed), f"{block[0]}\nprinted\n{printed}"


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("a  0.13\n7", True),
        ("a 0.14 7", False),
        ("b 0.12 7", False),
        ("a 0.12 8", False),
        ("", False),
    ],
)
def test_outputs_may_differ_only_in_spaces_and_in_a_last_decimal(printed, same):
    assert pages.agree("a 0.12 7", printed) is same


@pytest.mark.verify
def test_the_readmes_lines_go_from_a_model_to_curl(tmp_path):
    section = pages.ALL[0].read_text("utf-8").partition("## Serve it")[2]
    (_, source), (_, lines), *_ = re.findall(r"```(py|sh)\n(.*?)```", section, re.S)
    (tmp_path / "shop.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    lines = lines.replace("shop.py", f"shop.py --port {port}").replace(":8000", f":{port}")
    lines = lines.replace("ppl-bandits", shlex.join(served.COMMAND))
    printed = subprocess.check_output(
        ["bash", "-ec", f"trap 'kill $!' EXIT\n{lines}"],
        cwd=tmp_path,
        env=served.environment(),
        text=True,
        timeout=300,
    )
    _, decision, observed = map(json.loads, re.findall(r"^{.*", printed, re.M))
    assert (decision["id"], observed) == ("visitor 17", {"observed": 1})
    assert re.search(rf"banner: healthy.* {decision['arm']} +1\n", printed, re.S)


def test_the_readmes_links_lead_somewhere():
    targets = re.findall(r"\]\(([^)#:]+)[)#]", pages.ALL[0].read_text("utf-8"))
    assert targets
    assert [target for target in targets if not (pages.ROOT / target).exists()] == []


def test_the_reference_has_every_public_name():
    text = (pages.ROOT / "docs" / "reference.md").read_text("utf-8")
    entries = "".join(page.read_text("utf-8") for page in pages.ALL if page.parent.name == "api")
    modules = pb.envs, pb.extend, pb.models, pb.plots, pb.predictors, pb.sets
    names = [f"pb.{name}" for name in pb.__all__] + [n for m in modules for n in m.__all__]
    for kind in (pb.Agent, pb.Calibration, pb.Log, pb.Posterior, pb.Replay, pb.Result):
        names += [name for name in dir(kind) if not name.startswith("_")]
    assert [name for name in names if f"`{name}`" not in text] == []
    paths = {f"{module.__name__}.{name}" for module in (pb, *modules) for name in module.__all__}
    assert set(re.findall(r"::: (\S+)", entries)) == paths - {module.__name__ for module in modules}


def test_the_gallery_has_every_example():
    text = (pages.ROOT / "docs" / "gallery.md").read_text("utf-8")
    scripts = [
        x for x in (pages.ROOT / "examples").rglob("*.py") if "__main__" in x.read_text("utf-8")
    ]
    assert len(scripts) > 20
    assert [x.stem for x in scripts if f".{x.stem}`" not in text] == []


def test_the_architecture_names_files_that_exist():
    text = (pages.ROOT / "docs" / "architecture.md").read_text("utf-8")
    package = pages.ROOT / "ppl_bandits"
    named = set(re.findall(r"\w+(?:/\w+)+\.py", text))
    assert len(named) > 100
    # The drawings leave out the agent's folder.
    assert [
        x for x in named if not ((package / x).exists() or (package / "agent" / x).exists())
    ] == []
