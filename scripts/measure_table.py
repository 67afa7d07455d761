"""Times `ivope.load` on a one-step table of a million rows, 50 mixed columns and 100 actions, beside pandas."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import ivope

ROWS = 1_000_000
OPTIONS = {"obs": "x*", "action": "offer", "reward": "revenue", "one_step": True}


def make_table() -> pd.DataFrame:
    rng = np.random.default_rng(0)

    def labels(count: int) -> pd.Index:
        return pd.Index([f"level {index}" for index in range(count)]).take(rng.integers(count, size=ROWS))

    gaps = [0.05] * 5 + [0.0] * 20
    columns = [np.where(rng.random(ROWS) < share, np.nan, rng.normal(size=ROWS).round(4)) for share in gaps]
    columns += [rng.integers(100, size=ROWS) for _ in range(10)] + [rng.random(ROWS) < 0.5 for _ in range(2)]
    columns += [labels(count) for count in (5, 50, 3000) * 4]
    columns.append(pd.Timestamp("2020") + pd.to_timedelta(rng.integers(1000, size=ROWS), "D"))
    table = pd.DataFrame({f"x{index}": column for index, column in enumerate(columns)})
    return table.assign(offer=labels(100), revenue=rng.random(ROWS).round(2))


def seconds(function, *arguments, **options) -> str:
    start = time.process_time()
    function(*arguments, **options)
    return f"{time.process_time() - start:.1f}"


def main() -> None:
    table = make_table()
    print("| source | `ivope.load`, CPU-seconds | pandas, reading only |\n|---|---|---|")
    print(f"| frame | {seconds(ivope.load, table, **OPTIONS)} | |")
    with tempfile.TemporaryDirectory() as folder:
        parquet, text = Path(folder) / "log.parquet", Path(folder) / "log.csv"
        table.to_parquet(parquet)
        pyarrow.csv.write_csv(pa.table(table), text)
        for name, path, read in (("Parquet", parquet, pd.read_parquet), ("CSV", text, pd.read_csv)):
            print(f"| {name} | {seconds(ivope.load, path, **OPTIONS)} | {seconds(read, path)} |")


if __name__ == "__main__":
    main()
