"""The programs that the release documented still run without a warning, and print the same.

Their outputs are rounded to what does not depend on the draws of a seed, which may change.
"""

import doctest
import re

import pages
import pytest

PROGRAMS = pages.ROOT / "tests" / "fixtures" / "released-programs"
PAGES = sorted((PROGRAMS / "pages").rglob("*.txt"))
_SECTION = re.compile(r"^# (\S+)\n(.*?)(?:\n\n|\Z)", re.S | re.M)
DOCSTRINGS = dict(_SECTION.findall((PROGRAMS / "docstrings.txt").read_text("utf-8")))
CORRECTED = {
    "Sampled: mean[3].\n": "Sampled: mean[3].\n"
    "Searched: tempered SMC finds any other modes, and NUTS jumps between them.\n",
    "dm          0.27  0.27  0.27": "dm 0.27 NaN NaN",
    "[4. 2. 1.]": "[4.1 2. 1.]",  # a mean of 1,000 draws without a seed, with an error of 0.04
}
"""Outputs that have changed, with what is printed in their place. The changelog lists each."""
FIRST_ID = ".choose().id\n1", ".choose().id >= 10**14\nTrue"
"""Default ids no longer count from 1, as the changelog says too."""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_page(page):
    for block, printed in pages.run(page):
        if block["output"] is not None:
            wanted = block["output"]
            for old, new in CORRECTED.items():
                wanted = wanted.replace(old, new)
            assert pages.agree(wanted, printed), f"{block[0]}\nprinted\n{printed}"


def check_examples(name, text):
    """Run a docstring's examples, even those that the release's own tests skipped."""
    text = text.replace("# doctest: +SKIP", "").replace(*FIRST_ID)
    examples = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    assert examples.examples
    report = []
    outcome = doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    assert not outcome.failed, "".join(report)


def is_in_the_manual(page):
    """Tell whether today's page has the same code and outputs, which test_docs.py then runs."""
    today = pages.ROOT / page.relative_to(PROGRAMS / "pages").with_suffix(".md")
    if not today.exists():
        return False
    return [block[0] for block in pages.blocks(page)] == [block[0] for block in pages.blocks(today)]


def case(page):
    marks = [pytest.mark.slow] if page.stem in pages.SLOW else []
    return pytest.param(page, id=page.stem, marks=marks)


QUICK = [page for page in PAGES if page.stem not in pages.LONG and not is_in_the_manual(page)]


@pytest.mark.parametrize("page", [case(page) for page in QUICK])
def test_a_released_page_that_has_changed_since_still_runs(page):
    check_page(page)


@pytest.mark.verify
@pytest.mark.parametrize("page", [case(page) for page in PAGES])
def test_every_released_page_still_runs(page):
    check_page(page)


@pytest.mark.verify
@pytest.mark.parametrize("name", DOCSTRINGS)
def test_every_released_docstring_still_runs(name):
    check_examples(name, DOCSTRINGS[name])


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("import ppl_bandits as pb; pb.envs.Bernoulli(chances=[0.5])", TypeError),
        ("import warnings; warnings.warn('This will go.', FutureWarning)", FutureWarning),
        ("print(2)", AssertionError),
    ],
    ids=["an error", "a warning", "another output"],
)
def test_a_broken_program_is_noticed(code, fault, tmp_path):
    page = tmp_path / "page.txt"
    page.write_text(f"```python\n{code}\nprint(1)\n```\n\n```text\n1\n```\n", "utf-8")
    with pytest.raises(fault):
        check_page(page)
    with pytest.raises(AssertionError):
        check_examples("broken", f">>> {code}\n")
