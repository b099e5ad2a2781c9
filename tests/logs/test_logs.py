import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb

COLUMNS = {
    "arm": "item_id",
    "reward": "click",
    "propensity": "p",
    "context": ["age", "device"],
    "time": "when",
}
CLEAN = "item_id,click,p,age,device,when\n"
CLEAN += "7,1,0.25,1234.5,phone,2024-03-13 10:00\n12,0,0.5,20,desk,2024-04-02 09:30\n"
EXPECTED = pd.DataFrame(
    {
        "arm": [7, 12],
        "reward": [1.0, 0.0],
        "propensity": [0.25, 0.5],
        "time": pd.to_datetime(["2024-03-13 10:00", "2024-04-02 09:30"], utc=True),
        "age": [1234.5, 20],
        "device": ["phone", "desk"],
    }
)


def read(folder, text, name="log.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return pb.read_log(folder / name, **COLUMNS | options).to_frame()


def check(found):
    pd.testing.assert_frame_equal(found.astype(EXPECTED.dtypes), EXPECTED)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "Clicks, by item\n\n" + CLEAN.replace("\n7", "\n,,,,,\n\n7") + " \n",
        '"Clicks,\nby item\nand day"\n' + CLEAN,
        CLEAN.replace("2024-03-13", "Wed 13/03/2024").replace("2024-04-02", "Tue 02/04/2024"),
        CLEAN.replace("2024-03-13", "13. 3. 2024").replace(
            "2024-04-02 09:30", "2024/04/02 9:30 AM"
        ),
        "Item ID;CLICK;P;Age ;Device;When\n7;TRUE;0,25;1.234,5;phone;13.03.2024 "
        "10:00\n12;false;0,5;20;desk;02.04.2024 09:30\n",
        "item_id,click,p,age,device,when\n"
        '7.0,yes,25%,"1,234.5",phone,3/13/2024 10:00 AM\n12,No,5e-1,20,desk,4/2/2024 9:30 AM\n',
        CLEAN.replace("2024-03-13 10:00", "13 Mar 2024 10:00").replace(
            "2024-04-02 09:30", "2024-04-02T11:30+02:00"
        ),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    check(read(tmp_path, text))


def test_compressed_parquet_and_frames(tmp_path):
    check(read(tmp_path, gzip.compress(CLEAN.encode()), "log.csv.gz"))
    table = EXPECTED.set_axis(["item_id", "click", "p", "when", "age", "device"], axis=1)
    check(read(tmp_path, table.to_parquet(), "log.parquet"))
    check(pb.read_log(table, **COLUMNS).to_frame())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12,0", "12,", "'click', row 3, holds ''"),
        ("12,0", "12,maybe", "'click', row 3"),
        ("12,0", ",0", "'item_id', row 3.*empty"),
        ("0.5,20", "1.5,20", "'p', row 3.*at most 1"),
        ("0.5,20", "0.5,old", "'age', row 3"),
        ("0.5,20", "0,5,20", "Row 3 has more cells"),
        ("desk", "Phone", "'device', row 3.*only in spelling"),
        ("2024-03-13", "01/02/2024", "'when', row 2.*dayfirst"),
        ("2024-03-13 10:00", "soon", "'when', row 2"),
        ("2024-03-13 10:00", "23:50", "'when', row 2"),
        ("12,0", "#N/A,0", "'item_id', row 3.*missing"),
        ("12,0", "Total,1", "row 3.*totals"),
        (
            "phone,2024-03-13 10:00\n12,0,0.5,20,desk",
            '"a,2024-03-13\n12,0,0.5,20,b"',
            "stray quote",
        ),
        ("click,", "clicks,", "no column named 'click'"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


def test_an_ambiguous_number_needs_an_option(tmp_path):
    (tmp_path / "log.csv").write_text("arm;reward\na;1,234\nb;2\n")
    with pytest.raises(ValueError, match=r"row 2.*decimal="):
        pb.read_log(tmp_path / "log.csv")
    assert pb.read_log(tmp_path / "log.csv", decimal=",").to_frame()["reward"][0] == 1.234


@pytest.mark.parametrize(
    "cell",
    ["b|a c", "a c, b", "['a c', 'b']", "['a c' 'b']", ["b", "a c"], np.array(["b", "a c"])],
    ids=str,
)
def test_eligible_arms(cell):
    table = pd.DataFrame({"arm": ["b", "d"], "reward": 1, "pool": [cell, "d"]})
    assert pb.read_log(table, eligible="pool").to_frame()["eligible"].tolist() == [
        ["a c", "b"],
        ["d"],
    ]
    with pytest.raises(ValueError, match=r"row 1.*not listed"):
        pb.read_log(table.assign(arm="b"), eligible="pool")


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=20),
    st.sampled_from([",.", ";,", "\t.", "\t,"]),
)
def test_numbers_survive_any_dialect(tmp_path_factory, rewards, dialect):
    path, rewards = tmp_path_factory.mktemp("log") / "log.csv", [0.5, *rewards]
    pd.DataFrame({"arm": "a", "reward": rewards}).to_csv(path, sep=dialect[0], decimal=dialect[1])
    assert pb.read_log(path).to_frame()["reward"].tolist() == rewards


@pytest.mark.parametrize(
    "cells", [["$9.99", "$10.50"], ["5 kg", "12 kg"], ["unknown"] * 9 + ["31", "45"], [[1], [2]]]
)
def test_amounts_never_become_codes(cells):
    with pytest.raises(ValueError, match="Column 'x'"):
        pb.read_log(pd.DataFrame({"arm": "a", "reward": 1, "x": cells}), context="x")


def test_names_that_look_like_numbers_stay_apart():
    table = pd.DataFrame({"arm": ["1.1", "1.10"], "reward": 1, "pool": ["1.1|2", "1.10|2|x"]})
    assert pb.read_log(table, eligible="pool").arms == ["1.1", "1.10", "2", "x"]


def test_options_and_files_that_do_not_fit(tmp_path):
    with pytest.raises(ValueError, match=r"row 2.*dayfirst=True"):
        read(tmp_path, CLEAN.replace("2024-03-13", "03/13/2024"), dayfirst=True)
    for ending in ("gz", "zip", "xz"):
        with pytest.raises(ValueError, match="not a whole table"):
            read(tmp_path, CLEAN, f"log.csv.{ending}")


@pytest.mark.parametrize("propensity", [0.0, -0.5, 1.5, 50])
def test_a_constant_propensity_must_be_a_probability(propensity):
    with pytest.raises(ValueError, match="above 0 and at most 1"):
        pb.read_log({"arm": [0, 1], "reward": [1, 0]}, propensity=propensity)


@pytest.fixture(params=["pandas", "polars", "dict", "csv"])
def source(request, tmp_path):
    """Gives a dict of columns in one of the forms that `read_log` takes."""

    def as_csv(columns):
        pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False)
        return tmp_path / "log.csv"

    return {"pandas": pd.DataFrame, "polars": pl.DataFrame, "dict": dict, "csv": as_csv}[
        request.param
    ]


def with_context(source, cells):
    columns = {"arm": ["a"] * len(cells), "reward": [1] * len(cells), "x": cells}
    return pb.read_log(source(columns), context="x").to_frame()["x"].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["NO", "NO", "SE"],
        ["NO", "NO"],
        ["no"],
        ["NO", "NA", "NA"],
        ["yes", "no", "maybe"],
        ["true", "false", "unknown"],
        ["yes", "no"] * 600 + ["maybe"],
    ],
    ids=lambda cells: " ".join(cells[-3:]),
)
def test_names_that_look_like_truths_stay_names(source, cells):
    assert with_context(source, cells) == cells


def test_truths_alone_are_numbers(source):
    assert with_context(source, ["yes", "No", "1", "FALSE"]) == [1, 0, 1, 0]
    np.testing.assert_array_equal(with_context(source, ["yes", "no", ""]), [1, 0, np.nan])


@pytest.mark.parametrize(
    "slip",
    ["control a.", "\uff43ontrol a", "control\u200b a", "control  a", "control_a", "'control a'"],
)
def test_a_slip_makes_no_new_arm_or_level(source, slip):
    names = ["control a", slip, "b"]
    columns = {"arm": names, "reward": [1, 0, 1]}
    with pytest.raises(ValueError, match=r"only in spelling.*arms="):
        pb.read_log(source(columns))
    assert pb.read_log(source(columns), arms=names).to_frame()["arm"].tolist() == names
    with pytest.raises(ValueError, match=r"only in spelling.*categories="):
        with_context(source, names)
    if "'" not in slip:  # quotes belong to the syntax of a list
        pools = {"arm": ["control a", "b"], "reward": [1, 0], "pool": ["control a", f"b|{slip}"]}
        with pytest.raises(ValueError, match="only in spelling"):
            pb.read_log(source(pools), eligible="pool")


def test_names_that_only_look_alike_stay_apart():
    names = ["A", "A+", "A-", "C#", "C++", "1-1", "11", "-1", "1", ".5", "5", "Go", "Go!", "Go?"]
    assert pb.read_log({"arm": names, "reward": [0] * len(names)}).arms == sorted(names)


ROWS = [[arm, str(reward)] for arm, reward in zip("ababab", [1.5, 2, 0, 4, 1, 3], strict=True)]


@pytest.mark.parametrize(
    ("place", "row", "kind"),
    [
        (6, ["Grand Total", "11.5"], "totals"),
        (6, ["SUM:", "=SUM(B2:B7)"], "totals"),
        (6, ["", "11.5"], "totals"),
        (6, ["Yhteensä", "11.5"], "totals"),
        (0, ["Total", "11.5"], "totals"),
        (3, ["a Total", "1.5"], "totals"),
        (6, ["Average", "1.92"], "averages"),
        (0, ["", "EUR"], "units"),
        (0, ["(name)", "[$]"], "units"),
        (3, ["arm", "reward"], "column names"),
        (6, ["\uff34otal", "?"], "totals"),
    ],
)
def test_a_row_that_is_no_decision_is_named(source, place, row, kind):
    arm, reward = map(list, zip(*ROWS[:place], row, *ROWS[place:], strict=True))
    with pytest.raises(ValueError, match=f"a row of {kind}"):
        pb.read_log(source({"arm": arm, "reward": reward}))


def test_the_totals_of_pandas_are_named_and_an_arm_may_be_called_total():
    table = pd.DataFrame({"arm": ["a", "b"], "reward": [1, 0]})
    table.loc["Total"] = table.sum()
    with pytest.raises(ValueError, match=r"row Total.*a row of totals"):
        pb.read_log(table)
    table = {"arm": ["Shell", "Total"], "reward": [1, 0]}
    assert len(pb.read_log(pb.read_log(table, arms=table["arm"]).to_frame())) == 2


@pytest.mark.parametrize("label", ["All", "All ads", "Total: account", "Total", None])
@pytest.mark.parametrize("days", [1, 3])
@pytest.mark.parametrize("step", [1, -1], ids=["below", "above"])
def test_totals_are_known_by_their_sums(label, days, step):
    columns = {"arm": ["a", "b", label][::step] * days, "reward": [3, 4, 7][::step] * days}
    with pytest.raises(ValueError, match=r"holds \[.*, 7\], which looks like a row of totals"):
        pb.read_log(columns)


@pytest.mark.parametrize(
    ("arm", "reward"),
    [
        (["none", "some", "all"], [0, 1, 1]),
        (["none", "some", "all"], [2, 3, 4]),
        (["none", "some", "all"] * 2, [2, 3, 5, 1, 1, 1]),
        (list("ababac"), [1, -1, 1, -1, 1, 1]),
    ],
)
def test_a_sum_by_chance_is_a_decision(arm, reward):
    assert pb.read_log({"arm": arm, "reward": reward}).to_frame()["arm"].tolist() == arm


def test_units_of_a_context_and_a_footnote_are_named(tmp_path):
    with pytest.raises(ValueError, match="a row of notes"):
        pb.read_log({"arm": ["a", "```"], "reward": ["1", ""], "age": ["3", ""]}, context="age")
    for text, kind in [(",,,years\n1,a,1,30\n", "units"), ("1,a,1,30\nSource: us,,,\n", "notes")]:
        (tmp_path / "log.csv").write_text("id,arm,reward,age\n" + text)
        with pytest.raises(ValueError, match=f"a row of {kind}"):
            pb.read_log(tmp_path / "log.csv", context="age")


@pytest.mark.parametrize("slip", ["\u0441ontrol", "control\0", "\x1b[32mcontrol\x1b[0m", "Control"])
def test_the_rarer_spelling_is_blamed(slip):
    with pytest.raises(ValueError, match=r"row 0, .* differs from 'control'"):
        pb.read_log({"arm": [slip, "control", "control"], "reward": [0, 1, 0]})


def test_full_width_numbers_are_read(source):
    assert with_context(source, ["\uff0d\uff11\uff0e\uff15", "2"]) == [-1.5, 2]


@pytest.mark.parametrize("cells", [["0", "1", "2+"], ["yes", "no", "none"]])
def test_names_among_numbers_are_told_of_categories(source, cells):
    with pytest.raises(ValueError, match=r"holds names, list them in categories=\{'x'"):
        with_context(source, cells)
