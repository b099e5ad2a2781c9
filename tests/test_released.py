"""Programs that were written against a release keep working."""

import json
import pathlib

from signatures import signatures


def test_every_released_argument_keeps_its_name_and_its_place():
    path, now = (
        pathlib.Path(__file__).parent / "fixtures" / "released-signatures.json",
        signatures(),
    )
    for name, (placed, named) in json.loads(path.read_text("utf-8")).items():
        assert now[name][0][: len(placed)] == placed, name
        assert set(named) <= {*now[name][0], *now[name][1]}, name
