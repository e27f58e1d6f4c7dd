"""The table of arms: one row for each config that a result measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from servetune.dashboards.parts import Result, figure
from servetune.dashboards.serving import METRICS, graph_list

_SETTINGS = {"arm.name": "arm", "draft": "draft", "draft.kv": "draft KV", "graphs": "graphs"}
_FIGURES = (
    *("acceptance_length", "acceptance_rate", "gsm8k_accuracy", "output_tok_s", "goodput_req_s"),
    *("ttft_ms_p50", "tpot_ms_p50", "failed_requests"),
)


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


def grid_of(rows: Sequence[dict[str, Any]]) -> Grid:
    """Without the columns that no row fills."""
    order = ("name", *_SETTINGS.values(), *(METRICS[key] for key in _FIGURES), "gates")
    headers = [header for header in order if any(row.get(header) is not None for row in rows)]
    return Grid(headers, [[row.get(header) for header in headers] for row in rows])


def arms_of(result: Result) -> list[dict[str, Any]]:
    if "sides" in result:
        return [
            _row(
                side["name"],
                result["config"],
                {key: after for key, (_, after) in side["config_difference"].items()},
                side["metrics"],
                gates_word(g for g in result["gates"] if g["name"].startswith(f"{side['name']}: ")),
            )
            for side in result["sides"]
        ]
    if confirmation := result.get("confirmation"):
        return [trial_row(name, result, confirmation[name]) for name in ("default", "tuned")]
    return [own_row("best" if result.get("best") else result["command"], result)]


def own_row(name: str, result: Result) -> dict[str, Any]:
    """Of the config that the result's metrics describe."""
    changes = _knobs(result["best"]) if result.get("best") else {}
    return _row(name, result["config"], changes, result["metrics"], gates_word(result["gates"]))


def trial_row(name: str, result: Result, trial: Result) -> dict[str, Any]:
    if "metrics" not in trial:
        return _row(
            name, result["config"], _knobs(trial), {}, "pruned" if "pruned" in trial else "run failed"
        )
    failed = ", ".join(trial["failed_gates"]) or "a graph size is not trusted"
    gates = f"FAILED: {failed}" if not trial["feasible"] else "passed" if result["gates"] else None
    return _row(name, result["config"], _knobs(trial), trial["metrics"], gates)


def gates_word(gates: Iterable[Result]) -> str | None:
    gates = list(gates)
    failed = [gate["name"] for gate in gates if not gate["passed"]]
    return f"FAILED: {', '.join(failed)}" if failed else "passed" if gates else None


def _knobs(trial: Result) -> dict[str, Any]:
    graphs = {f"graphs.{key}": value for key, value in trial["graphs"].items()}
    return graphs | {"draft.length": trial["draft_length"]}


def _row(name: str, config: Result, changes: Result, metrics: Result, gates: str | None) -> dict[str, Any]:
    def setting(key: str) -> Any:
        section, name = key.split(".")
        return changes.get(key, config[section][name])

    figures = {METRICS[key]: metrics.get(key) for key in _FIGURES}
    if setting("backend.url") or ("output_tok_s" not in metrics and not gates):  # its settings are not known
        return {"name": name, **figures, "gates": gates}
    has_draft = setting("draft.name") != "none"
    head = str(setting("draft.path") or setting("draft.name")).rpartition("/")[2]
    return {
        "name": name,
        "arm": setting("arm.name"),
        "draft": f"{head} x{setting('draft.length')}" if has_draft else "none",
        "draft KV": setting("draft.kv") if has_draft and setting("backend.name") == "builtin" else None,
        "graphs": graph_list({key: setting(f"graphs.{key}") for key in ("batch_sizes", "padding")}),
        **figures,
        "gates": gates,
    }
