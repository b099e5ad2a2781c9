"""Play any labelled CSV as a bandit: guess a row's label, and learn only whether that was right.

    python -m examples.logs.labelled_csv                        # scikit-learn's handwritten digits
    python -m examples.logs.labelled_csv data.csv --label kind  # your own file

Text columns are one-hot encoded, and numeric ones are standardised.
"""

import csv
import functools
import io

import pandas as pd
from pandas.io.common import get_handle

import ppl_bandits as pb
from examples import running

MAX_COLUMNS = 1000


def read_table(path: str) -> pd.DataFrame:
    """Read a table split by commas, semicolons or tabs, skipping a title and empty rows."""
    with get_handle(path, "r", encoding="utf-8-sig", compression="infer") as opened:
        text = opened.handle.read()
    splits = []
    for separator in ",;\t":
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text), delimiter=separator)
        ]
        rows = [row for row in rows if any(row)]
        width = max(map(len, rows), default=0)
        header = next(
            (i for i, row in enumerate(rows) if sum(map(bool, row)) > max(1, width / 2)), len(rows)
        )
        rows = rows[header:]
        if len(rows) > 1 and all(len(row) == len(rows[0]) for row in rows):
            splits.append(rows)
    if not splits:
        raise ValueError(f"{path} needs a header, and rows with as many cells as the header.")
    header, *rows = max(splits, key=lambda rows: len(rows[0]))
    return pd.DataFrame(rows, columns=header).drop(columns="", errors="ignore")


def encode(table: pd.DataFrame) -> pd.DataFrame:
    """Turn every column into numbers; a missing number becomes the column's mean."""
    parts = []
    for name, column in table.astype(str).items():
        numbers = pd.to_numeric(column.str.replace(",", "."), errors="coerce")
        missing = column.str.lower().isin(["", "?", "na", "n/a", "nan", "null"])
        if (numbers.notna() | missing).all() and not missing.all():
            parts.append(((numbers - numbers.mean()) / numbers.std()).fillna(0.0))
        elif column.nunique() > MAX_COLUMNS:
            raise ValueError(f"The text column {name!r} has too many values to encode. Drop it.")
        else:
            parts.append(pd.get_dummies(column.str.lower(), prefix=str(name), dtype=float))
    if all(isinstance(part, pd.Series) for part in parts):  # a one-hot column spans a constant
        parts.append(pd.Series(1.0, table.index, name="constant"))
    return pd.concat(parts, axis=1)


def main(arguments: list[str] | None = None) -> pb.Result:
    """Play exact linear Thompson sampling against greedy and random guesses."""
    parser = running.parser(__doc__)
    parser.add_argument("csv", nargs="?", help="a CSV file, which may be compressed")
    parser.add_argument("--label", help="the label's column; by default the last")
    parser.add_argument("--noise", type=float, default=0.3, help="the model's reward sd")
    parser.add_argument("--horizon", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args(arguments)
    try:
        table = read_table(options.csv) if options.csv else digits()
        by_name = {str(name).lower(): name for name in table.columns}
        label = by_name.get((options.label or table.columns[-1]).strip().lower())
        if label is None:
            raise ValueError(f"No column is named {options.label!r}. They are {list(table)}.")
        labels = table[label].astype(str).str.lower().replace("", None)
        env = pb.envs.Classification(encode(table.drop(columns=label)).to_numpy(), labels)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(table):,} rows, {env.x.shape[1]} encoded columns, {env.num_arms} labels")
    model = functools.partial(pb.models.linear_per_arm, noise=options.noise)
    result = pb.simulate(
        env,
        {"Thompson": pb.Thompson(model), "greedy": pb.Greedy(model), "random": pb.Uniform()},
        horizon=300 if options.quick else options.horizon,
        runs=2 if options.quick else options.runs,
    )
    running.report_learning(result)
    running.save(pb.plots.regret(result), options, "labelled_csv")
    return result


def digits() -> pd.DataFrame:
    """Return Alpaydin and Kaynak's handwritten digits, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    return load_digits(as_frame=True).frame


if __name__ == "__main__":
    main()
