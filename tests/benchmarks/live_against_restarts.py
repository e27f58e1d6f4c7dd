"""How well a study's live trials foretell a fresh start with the same settings.

usage: python tests/benchmarks/live_against_restarts.py STUDY_FOLDER [COUNT]

It measures COUNT of the live trials again, four by default, each on a start of its own. They are the worst,
which shows whether a loss is foretold too, and then the best ones, among which the winner is decided.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from servetune.tuner.config.tree import Tree
from servetune.tuner.trials.results.tuning import ScoredTrial, TuneResult


def measure_fresh(study, result, settings):
    """Returns the metrics, and the seconds that the command took."""
    config = yaml.safe_load((study / "best.yaml").read_text())
    for key in result.best.pinned or ():
        Tree(config).set(key, None)
    for knob, value in settings.items():
        Tree(config).set(knob.key, value)
    for key, value in settings.changes().items():
        Tree(config).set(key, value)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fresh.yaml").write_text(json.dumps(config))
        for table in study.glob("tiles.json"):
            shutil.copy(table, folder)
        command = [sys.executable, "-m", "servetune", "measure", "--config-dir", folder]
        start = time.monotonic()
        ended = subprocess.run(
            [*command, "--config-name", "fresh", f"home={folder}", f"out={folder}/run"],
            capture_output=True,
            text=True,
            check=False,
        )
        if not (file := Path(folder, "run/result.json")).exists():
            sys.exit(ended.stderr)
        return json.loads(file.read_text())["metrics"], time.monotonic() - start


def main(folder, count="4"):
    study = Path(folder)
    result = TuneResult.model_validate_json((study / "result.json").read_text())
    objective = result.objective[0]
    live = [trial for trial in result.trials if isinstance(trial, ScoredTrial) and trial.live]
    if len(live) < int(count):
        sys.exit(f"The study has only {len(live)} live trials.")
    live.sort(key=lambda trial: trial.metrics[objective])

    print(f"| settings | live {objective} | fresh | live over fresh | TPOT p50, ms | live, s | fresh, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    fresh = []
    for trial in [live[0], *live[len(live) - int(count) + 1 :]]:
        settings, estimate = result.settings_of(trial), trial.metrics[objective]
        metrics, took_s = measure_fresh(study, result, settings)
        fresh.append(metrics[objective])
        error = f"{estimate / fresh[-1] - 1:+.1%}" if fresh[-1] else ""
        tpot = " and ".join(f"{each['tpot_ms_p50']:.1f}" for each in (trial.metrics, metrics))
        figures = f"{estimate:.2f} | {fresh[-1]:.2f} | {error} | {tpot} | {trial.took_s:.0f} | {took_s:.0f}"
        print(f"| {settings} | {figures} |", flush=True)
    print(
        f"On fresh starts, the best live trial is {1 - fresh[-1] / max(fresh):.1%} behind the best of these."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
