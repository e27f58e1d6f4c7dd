"""What the terminal summaries are made of."""

from rich import box
from rich.table import Column, Table

from servetune.tuner.config.sections.serving import ModelConfig


def new_table(*headers: str) -> Table:
    columns = (Column(header, justify="right", overflow="fold") for header in headers[1:])
    return Table(headers[0], *columns, box=box.SIMPLE_HEAD, pad_edge=False)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if isinstance(value, int) else 3 if value < 10 else 1}f}"


def model_name(model: ModelConfig) -> str:
    return f"The first {model.layers} layers of {model.path}" if model.layers else model.path
