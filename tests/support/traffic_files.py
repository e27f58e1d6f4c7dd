"""Rows, saved in each format that servetune reads, and a tokenizer whose prompts can be read back."""

import csv
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

FORMATS = ("jsonl", "json", "csv", "parquet")
TEMPLATE = (
    "{% for tool in tools or [] %}tool: {{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %} <think></think>{% endif %}"
    "{{ tone }}{% endif %}"
)


def save(folder, suffix, rows):
    file, names = folder / f"rows.{suffix}", list(dict.fromkeys(name for row in rows for name in row))
    if suffix == "parquet":
        parquet.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), file)
    elif suffix == "csv":
        with file.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, names)
            writer.writeheader()
            writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    else:
        file.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    return file


def _cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value


@dataclass
class ByteModel:
    tokenizer: object
    context_limit: int = 4096
    vocab_size: int = 257
    stop_tokens: frozenset = frozenset()


def byte_model(template=TEMPLATE):
    from tiny_models import byte_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return ByteModel(tokenizer)


def sent(file, model):
    """Each request's prompt as text, and all that a run says of the file."""
    from servetune.tuner.traffic.encoding import PromptEncoder
    from servetune.tuner.traffic.files import read_traffic

    traffic = read_traffic(file)
    encoder = PromptEncoder(model, traffic.prompts[0].source, uses_template=True)
    texts = [model.tokenizer.decode(encoder.token_ids(prompt, 1)) for prompt in traffic.prompts]
    return texts, [*traffic.notices, *encoder.notices()]


def built(configs, rows, *overrides, suffix="jsonl", model=None):
    """The conversations of a file of these rows, and all that a run says of them."""
    from servetune.tuner.traffic.workloads import conversations_and_notices

    # A file is read anew only if its size or its time has changed.
    file = save(Path(tempfile.mkdtemp(dir=".")), suffix, rows)
    (config,) = configs(f"workload.path={file}", *overrides)
    return conversations_and_notices(config.workload, model or byte_model(), config.seed)


def codes(notices):
    return [notice.code for notice in notices if not isinstance(notice, str)]


def text_of(notices):
    return " ".join(getattr(notice, "text", notice) for notice in notices)
