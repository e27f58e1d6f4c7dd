"""The streaming reader of JSON arrays, against the standard library."""

import io
import json
import random

import pytest

from servetune.tuner.traffic import json_array


@pytest.mark.parametrize("block", [1, 7, 1 << 20])
def test_items_lines_and_flaws_do_not_depend_on_where_a_block_ends(block, monkeypatch):
    monkeypatch.setattr(json_array, "_BLOCK", block)
    rng = random.Random(block)
    for _ in range(300):
        items = [{"a": rng.choice([123.5, "x]\n,", [1, {}], None])} for _ in range(rng.randint(0, 4))]
        text = json.dumps(items, indent=1) + "\n"
        starts = [number for number, line in enumerate(text.splitlines(), 1) if line == " {"]
        assert list(json_array.array_items(io.StringIO(text))) == list(zip(starts, items, strict=True))
        cut = rng.randrange(1, len(text))
        broken = rng.choice([text[:cut] + "\x01" + text[cut:], text.rstrip()[: min(cut, len(text) - 2)]])
        with pytest.raises(json.JSONDecodeError) as theirs:
            json.loads(broken)
        with pytest.raises(json_array.NotJson) as ours:
            list(json_array.array_items(io.StringIO(broken)))
        assert ours.value.line == theirs.value.lineno, broken
