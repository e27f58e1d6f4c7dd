"""The table of arms: one row for each config that a result measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from servetune.dashboards.parts import figure
from servetune.dashboards.serving import METRICS, graph_list
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.findings import Gate, Metrics
from servetune.tuner.trials.results.base import Result
from servetune.tuner.trials.results.serving import CompareResult, ServingResult
from servetune.tuner.trials.results.tuning import FailedTrial, ScoredTrial, StoredSettings, TuneResult

_FIGURES = (
    *("acceptance_length", "acceptance_rate", "gsm8k_accuracy", "output_tok_s", "goodput_req_s"),
    *("ttft_ms_p50", "tpot_ms_p50", "failed_requests"),
)

Row = dict[str, str | float | None]


@dataclass(frozen=True)
class Grid:
    headers: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]

    @property
    def shown(self) -> list[list[str]]:
        return [[cell if isinstance(cell, str) else figure(cell) for cell in row] for row in self.rows]

    def without(self, *headers: str) -> "Grid":
        kept = [index for index, header in enumerate(self.headers) if header not in headers]
        return Grid([self.headers[i] for i in kept], [[row[i] for i in kept] for row in self.rows])


def grid_of(rows: Sequence[Row]) -> Grid:
    """Without the columns that no row fills."""
    last = (*(METRICS[key] for key in _FIGURES), "gates")
    order = (*dict.fromkeys(header for row in rows for header in row if header not in last), *last)
    headers = [header for header in order if any(row.get(header) is not None for row in rows)]
    return Grid(headers, [[row.get(header) for header in headers] for row in rows])


def arms_of(result: Result) -> list[Row]:
    if isinstance(result, CompareResult):
        return [
            _row(side.name, result.config_of(side), side.metrics, _gates_word(result.gates_of(side)))
            for side in result.sides
        ]
    if isinstance(result, TuneResult) and result.confirmation:
        sides = {"default": result.confirmation.default, "tuned": result.confirmation.tuned}
        return [trial_row(name, result, side) for name, side in sides.items()]
    return [own_row("best" if isinstance(result, TuneResult) and result.best else result.command, result)]


def own_row(name: str, result: Result) -> Row:
    """Of the config that the result's metrics describe."""
    config = result.served_config if isinstance(result, ServingResult) else result.config
    return _row(name, config, result.metrics, _gates_word(result.gates))


def trial_row(name: str, result: TuneResult, trial: ScoredTrial | FailedTrial) -> Row:
    gates: str | None
    if trial.stale:
        gates = "stale"
    elif isinstance(trial, FailedTrial):
        gates = "run failed" if trial.pruned is None else "pruned"
    elif trial.feasible:
        gates = "passed" if result.gates else None
    else:
        gates = f"FAILED: {', '.join(trial.failed_gates) or 'a graph size is not trusted'}"
    return _row(name, result.config_of(trial), trial.metrics if isinstance(trial, ScoredTrial) else {}, gates)


def knob_cells(result: TuneResult, trial: StoredSettings) -> Row:
    settings = result.settings_of(trial)
    return {knob.title: str(settings[knob.name]) for knob in result.searched_knobs}


def _gates_word(gates: Sequence[Gate]) -> str | None:
    failed = [gate.name for gate in gates if not gate.passed]
    return f"FAILED: {', '.join(failed)}" if failed else "passed" if gates else None


def _row(name: str, config: Config, metrics: Metrics, gates: str | None) -> Row:
    figures = {METRICS[key]: metrics.get(key) for key in _FIGURES}
    if config.backend.url or ("output_tok_s" not in metrics and not gates):  # its settings are not known
        return {"name": name, **figures, "gates": gates}
    draft, has_draft = config.draft, config.draft.name != "none"
    head = (draft.path or draft.name).rpartition("/")[2]
    return {
        "name": name,
        "arm": config.arm.name,
        "draft": f"{head} x{draft.length}" if has_draft else "none",
        "draft KV": draft.kv if has_draft and config.backend.name == "builtin" else None,
        "graphs": graph_list(config.graphs),
        **figures,
        "gates": gates,
    }
