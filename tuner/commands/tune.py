"""`servetune tune`: tiles, then graph lists, then a fresh contest between the winner and the default."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from servetune.dashboards.terminal import summary
from servetune.tuner import run_folder
from servetune.tuner.console import progress_bar, results
from servetune.tuner.exports.native import TILES_FILE, best_yaml
from servetune.tuner.gain import paired_gain
from servetune.tuner.graph_search import GraphSearch, search_graphs
from servetune.tuner.job import CPU_LABEL, Job, open_job, succeeded
from servetune.tuner.metrics import derive, objective
from servetune.tuner.spaces.tiles import shapes_to_tune
from servetune.tuner.tile_search import TunedShape, as_records, as_tiles, search_tiles
from servetune.tuner.tile_table import TileTable
from servetune.tuner.trial import Failure, Measurement, Trial


def run(given: Mapping[str, Any]) -> None:
    with open_job("tune", given) as job:
        with progress_bar("Default config") as progress:
            outcome = job.run_trial(f"default: {job.config.graphs}", "default", job.default, progress)
        baseline = succeeded(outcome, "The default config")
        tuned_shapes = _tune_tiles(job, baseline)
        search = search_graphs(job, as_tiles(tuned_shapes, job.given_tiles), baseline)

        runs, winner, confirmation = {job.default: [baseline]}, job.default, None
        if challenger := _best_challenger(search, job.default):
            runs = _measure_in_turns(job, challenger)
            default, tuned = (_described(trial, runs[trial]) for trial in (job.default, challenger))
            gain = paired_gain(default["repeats"], tuned["repeats"])
            winner = challenger if gain.is_real else job.default
            confirmation = {"default": default, "tuned": tuned, "gain": asdict(gain)}
            job.tracked.log(metrics={f"gain_{name}": value for name, value in asdict(gain).items()})
        verdict = "keep_default" if winner == job.default else "improved"
        job.tracked.tag("verdict", verdict)
        sections = job.serving_sections(runs[winner][-1]) | {
            "verdict": verdict,
            "confirmation": confirmation,
            "graphs": {"histogram": search.histogram, "step_ms": search.step_ms, "proposed": search.proposed},
            "tiles": as_records(tuned_shapes),
            "trials": [_described(trial, outcome) for trial, outcome in search.outcomes.items()],
        }
        results.print(summary(job.save(derive(*runs[winner]), sections, _write_best(job, given, winner))))


def _tune_tiles(job: Job, baseline: Measurement) -> list[TunedShape]:
    gpu, config = job.environment.gpu, job.config
    if gpu is None:
        job.note(f"No GPU: skipping GEMM tiles, and searching graph lists on the CPU. {CPU_LABEL}")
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
    rows = {*range(1, max(baseline.steps.decode_by_batch) + 1), *baseline.steps.replays_by_size}
    return search_tiles(job, shapes_to_tune(job.loaded.mxfp8_weights, rows), gpu, budget_share=0.5)


def _best_challenger(search: GraphSearch, default: Trial) -> Trial | None:
    values = {
        trial: objective(outcome)
        for trial, outcome in search.outcomes.items()
        if trial != default and not isinstance(outcome, Failure)
    }
    return max(values, key=values.__getitem__, default=None)


def _measure_in_turns(job: Job, challenger: Trial) -> dict[Trial, list[Measurement]]:
    """The search's own figures are not reused: its winner is partly the luckiest trial."""
    pair = [("default", job.default), ("tuned", challenger)]
    repeats = range(job.config.search.confirm_repeats)
    order = [(repeat, *side) for repeat in repeats for side in (pair[::-1] if repeat % 2 else pair)]
    runs: dict[Trial, list[Measurement]] = {job.default: [], challenger: []}
    with progress_bar("Winner against default") as progress:

        def report(fraction: float) -> None:
            progress((sum(map(len, runs.values())) + fraction) / len(order))

        for repeat, side, trial in order:
            outcome = job.run_trial(f"confirm {repeat}: {side}", "confirm", trial, report)
            runs[trial].append(succeeded(outcome, f"Measuring the {side} config again"))
    return runs


def _described(trial: Trial, outcome: list[Measurement] | Measurement | Failure) -> dict[str, Any]:
    described = {"graphs": trial.graphs.model_dump(mode="json"), "tuned_shapes": len(trial.tiles)}
    if isinstance(outcome, Failure):
        return described | {"failure": outcome.reason}
    if isinstance(outcome, Measurement):
        return described | {"metrics": derive(outcome)}
    return described | {"metrics": derive(*outcome), "repeats": [objective(run) for run in outcome]}


def _write_best(job: Job, given: Mapping[str, Any], winner: Trial) -> list[Path]:
    out, on_gpu = job.config.out, job.environment.gpu is not None
    files = [run_folder.write(out / "best.yaml", best_yaml(job.config, given, winner.graphs, on_gpu))]
    if on_gpu:
        table = TileTable.of(winner.tiles, job.config.gemm.activations, job.environment)
        files.append(run_folder.write_json(out / TILES_FILE, table.model_dump(mode="json")))
    return files
