"""The planted faults still fit the source. `breaks.py` itself shows that each is noticed."""

from breaks import BREAKS, ROOT

PACKAGE = ROOT / "ppl_bandits"


def test_each_fault_has_one_place_and_a_test():
    for name, fault in BREAKS.items():
        assert (PACKAGE / fault.file).read_text("utf-8").count(fault.piece) == 1, name
        file, test = fault.test.split("::")
        assert f"def {test}(" in (ROOT / "tests" / file).read_text("utf-8"), name


def test_every_package_has_a_fault():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert {fault.file.split("/")[0] for fault in BREAKS.values()} == packages
