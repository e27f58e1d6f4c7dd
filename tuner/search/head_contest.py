"""Trained heads against the drafts that need no training, on prompts that none of them has seen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from servetune.tuner.analysis.acceptance import pooled
from servetune.tuner.analysis.comparison import acceptance_changes
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.job import Job, no_gates
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.results.benchmarks import HeldOutDraft
from servetune.tuner.trials.trial import Trial

_NO_HEAD = {"draft.path": None, "draft.revision": None, "draft.layer_ids": None}


def on_held_out(job: Job[Any], prompts: Path, count: int, heads: Mapping[str, Path]) -> list[HeldOutDraft]:
    """The first is the config's own draft, or else n-gram lookup. The others are compared with it."""
    base, draft = _serving(job.config, prompts, count), job.config.draft
    drafts: dict[str, dict[str, Any]] = {draft.path or draft.name: {}} if draft.has_a_head else {}
    drafts["ngram"] = _NO_HEAD | {"draft.name": "ngram"}
    drafts |= {name: _NO_HEAD | {"draft.name": "eagle3", "draft.path": str(at)} for name, at in heads.items()}
    runs = {}
    for name, changes in drafts.items():
        trial = Trial(base.changed(changes), base=base)
        with progress_bar(f"Held-out prompts with {name}") as progress:
            outcome = job.run_trial(f"held out: {name}", "held out", trial, progress, gates_of=no_gates)
        runs[name] = succeeded(outcome, f"Serving the held-out prompts with {name}")
    first = next(iter(runs.values()))
    return [
        HeldOutDraft(
            name=name,
            is_trained=name in heads,
            acceptance=pooled(run.requests, run.draft_length),
            output_tok_s=derive(run)["output_tok_s"],
            change=None if run is first else acceptance_changes([first], [run]).get("acceptance_length"),
        )
        for name, run in runs.items()
    ]


def _serving(config: Config, prompts: Path, count: int) -> Config:
    """Every draft gets the same fixed length, so that their acceptance compares."""
    return config.changed(
        {
            **{"workload.name": "file", "workload.path": str(prompts), "workload.requests": count},
            **{"workload.max_tokens": config.train.max_tokens, "workload.shared_prefix": 0},
            **{"workload.rate": None, "workload.replay": False},
            **{"draft.length": config.draft.tokens or config.draft.length or 1, "draft.schedule": None},
            **{"probes.eval": None, "probes.logit_requests": 0, "probes.multiple_choice": None},
        }
    )
