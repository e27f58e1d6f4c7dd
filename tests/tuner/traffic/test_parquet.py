"""One table, as the common writers of Parquet save it."""

from datetime import datetime
from decimal import Decimal
from math import nan

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.questions import read_choice_questions

PROMPTS, ARRIVALS, CAPS = ["é, a", " b"], [0, 2], [None, 3]
COLUMNS = {"prompt": PROMPTS, "arrival_s": ARRIVALS, "max_tokens": CAPS}
DATES = [datetime(2024, 1, 1, 0, 0, second) for second in ARRIVALS]


def by_arrow(changed=(), **options):
    columns = {name: cells for name, cells in (COLUMNS | dict(changed)).items() if cells is not None}
    return lambda file: parquet.write_table(pa.table(columns), file, **options)


def by_pandas(index, **columns):
    return pd.DataFrame({"prompt": PROMPTS, "max_tokens": CAPS, **columns}, index).to_parquet


WRITERS = {
    **{f"{name}.parquet": by_arrow(compression=name) for name in ("none", "zstd", "brotli", "lz4")},
    "pandas' example.parquet.gzip": by_arrow(compression="gzip"),
    "short.PQ": by_arrow(),
    "row groups.parq": by_arrow(row_group_size=1),
    "nan.parquet": by_arrow({"max_tokens": [nan, 3], "unknown": [nan, nan]}),
    "narrow.parquet": by_arrow({"max_tokens": pa.array(CAPS, pa.uint8())}),
    "decimals.parquet": by_arrow({"arrival_s": list(map(Decimal, ARRIVALS))}),
    "numbers as text.parquet": by_arrow({"arrival_s": ["0", "2"], "max_tokens": ["", "3"]}),
    "unmarked text.parquet": by_arrow({"prompt": [prompt.encode() for prompt in PROMPTS]}),
    "large text.parquet": by_arrow({"prompt": pa.array(PROMPTS, pa.large_string())}),
    "int96.parquet": by_arrow({"arrival_s": None, "timestamp": DATES}, use_deprecated_int96_timestamps=True),
    "categories.parquet": by_pandas(
        None, prompt=pd.Categorical(PROMPTS), arrival_s=ARRIVALS, unknown=pd.Categorical(["", ""])
    ),
    "date index.parquet": by_pandas(pd.DatetimeIndex(DATES, name="timestamp")),
    "range index.parquet": by_pandas(pd.RangeIndex(0, 4, 2, name="arrival_s")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_writers_types_give_the_same_requests(name, tmp_path):
    WRITERS[name](tmp_path / name)
    file = read_traffic(tmp_path / name)
    found = [(p.content, p.arrival_s - file.prompts[0].arrival_s, p.max_tokens) for p in file.prompts]
    assert (found, file.notices) == (list(zip(PROMPTS, ARRIVALS, CAPS, strict=True)), [])


def test_an_index_that_no_longer_fits_its_rows_is_not_used(tmp_path):
    frame = pd.DataFrame({"prompt": PROMPTS}, pd.RangeIndex(2, name="arrival_s"))
    parquet.write_table(pa.Table.from_pandas(frame).slice(1), tmp_path / "p.parquet")
    assert not read_traffic(tmp_path / "p.parquet").is_timed


def test_bytes_that_are_no_text_are_refused(tmp_path):
    by_arrow({"prompt": [b"\xff", b"a"]})(tmp_path / "p.parquet")
    with pytest.raises(BadInput, match="UTF8"):
        read_traffic(tmp_path / "p.parquet")


def test_nan_is_no_choice_of_a_question(tmp_path):
    row = {"question": "Which is more?", "A": 1.5, "B": 2.5, "C": nan, "answer": "B"}
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "q.parquet")
    assert read_choice_questions(tmp_path / "q.parquet").questions[0].choices == ("1.5", "2.5")
