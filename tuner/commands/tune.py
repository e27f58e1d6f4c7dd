"""`servetune tune`: tiles, then graph lists, then a fresh contest between the winner and the default."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from servetune.tuner import run_folder
from servetune.tuner.console import progress_bar
from servetune.tuner.exports.native import best_yaml
from servetune.tuner.gain import paired_gain
from servetune.tuner.graph_search import GraphSearch, draft_lengths, knobs_of, search_graphs
from servetune.tuner.job import CPU_LABEL, Job, succeeded
from servetune.tuner.judge import Judged, open_judged_job
from servetune.tuner.metrics import derive, objective
from servetune.tuner.spaces.tiles import shapes_to_tune
from servetune.tuner.tile_search import TunedShape, as_records, as_tiles, search_tiles
from servetune.tuner.trial import Failure, GateFailed, Measurement, Trial


def run(given: Mapping[str, Any]) -> None:
    with open_judged_job("tune", given) as (job, judge):
        with progress_bar("Default config") as progress:
            outcome = job.run_trial(f"default: {knobs_of(job.config)}", "default", job.default, progress)
            default = judge.judge(job.default, succeeded(outcome, "The default config"), control=True)
        tuned_shapes = _tune_tiles(job, default.measurement)
        search = search_graphs(job, judge, as_tiles(tuned_shapes, job.given_tiles), default)

        winner, repeats, confirmation = default, [], None
        verdict = "keep_default" if search.feasible(default) else "infeasible"
        if challenger := _best_challenger(search):
            # Fresh runs of both, since the search's winner is partly its luckiest.
            sides = [("default", job.default), ("tuned", challenger.trial)]
            before, after = job.measure_in_turns(sides, job.config.search.confirm_repeats, "confirm")
            gain = paired_gain(list(map(objective, before)), list(map(objective, after)))
            repeats = before
            # Gates come before speed: a default that fails them loses to any trial that passes.
            if gain.is_real or verdict == "infeasible":
                winner, repeats, verdict = challenger, after, "improved"
            confirmation = {
                "default": _described(search, default, before),
                "tuned": _described(search, challenger, after),
                "gain": asdict(gain),
            }
            job.tracked.log(metrics={f"gain_{name}": value for name, value in asdict(gain).items()})
        job.tracked.tag("verdict", verdict)
        sections = {
            "verdict": verdict,
            "confirmation": confirmation,
            "graphs": {
                "histogram": search.histogram,
                "step_ms": search.step_ms,
                "proposed": search.proposed,
                "suspect_sizes": sorted(search.suspect_sizes),
            },
            "tiles": as_records(tuned_shapes),
            "trials": [
                _settings(trial) | {"failure": found.reason}
                if isinstance(found, Failure)
                else _described(search, found)
                for trial, found in search.outcomes.items()
            ],
        }
        files = [] if verdict == "infeasible" else _write_best(job, given, winner.trial)
        judge.conclude(winner, sections, files, repeats)
    winner.enforce()
    if verdict == "infeasible":
        raise GateFailed(f"every trial has a graph size that is not trusted: {sorted(search.suspect_sizes)}.")


def _tune_tiles(job: Job, baseline: Measurement) -> list[TunedShape]:
    gpu, config = job.environment.gpu, job.config
    if gpu is None:
        job.note(f"No GPU: skipping GEMM tiles, and searching the rest on the CPU. {CPU_LABEL}")
        return []
    obstacles = {
        "the model has no MXFP8 layer (use model.quantization=mxfp8)": not job.loaded.mxfp8_weights,
        "gemm.backend is native": config.gemm.backend == "native",
        "search.tile_trials is 0": not config.search.tile_trials,
        "this workload has no decode step": not baseline.steps.decode_by_batch,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), job.loaded.triton_obstacle):
        job.note(f"Skipping GEMM tiles: {obstacle}.")
        return []
    # The search for a list may pick any size up to the largest batch, and the default list may pad past it.
    sizes = {*range(1, max(baseline.steps.decode_by_batch) + 1), *baseline.steps.replays_by_size}
    rows = {size * (1 + length) for size in sizes for length in draft_lengths(config)}
    return search_tiles(job, shapes_to_tune(job.loaded.mxfp8_weights, rows), gpu, budget_share=0.5)


def _best_challenger(search: GraphSearch) -> Judged | None:
    eligible = (j for j in search.judged if j.trial != search.baseline.trial and search.feasible(j))
    return max(eligible, key=lambda judged: objective(judged.measurement), default=None)


def _settings(trial: Trial) -> dict[str, Any]:
    graphs = trial.config.graphs.model_dump(mode="json")
    return {"graphs": graphs, "draft_length": trial.config.draft.tokens, "tuned_shapes": len(trial.tiles)}


def _described(search: GraphSearch, judged: Judged, repeats: Sequence[Measurement] = ()) -> dict[str, Any]:
    return _settings(judged.trial) | {
        "metrics": derive(*repeats or [judged.measurement]),
        "feasible": search.feasible(judged),
        "failed_gates": [gate.name for gate in judged.failed],
        **({"repeats": list(map(objective, repeats))} if repeats else {}),
    }


def _write_best(job: Job, given: Mapping[str, Any], winner: Trial) -> list[Path]:
    out, on_gpu = job.config.out, job.environment.gpu is not None
    files = [run_folder.write(out / "best.yaml", best_yaml(winner.config, given, on_gpu))]
    return [*files, job.write_tiles(winner.tiles)] if on_gpu else files
