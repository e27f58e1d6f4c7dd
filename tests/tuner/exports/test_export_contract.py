"""What every exporter in the table must do."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS, export_for
from servetune.tuner.exports.heads import Head
from servetune.tuner.search.serving.knobs import default_settings


@pytest.mark.parametrize("arm", ["aggregated", "disaggregated"])
@pytest.mark.parametrize("name", EXPORTERS)
def test_an_export_starts_from_its_own_files_and_holds_every_knob(name, arm, modelled, servetune, configs):
    exporter = EXPORTERS[name]
    modelled("measure", f"arm={arm}", "out=run")
    for version in {exporter.oldest, exporter.newest}:
        out = Path(str(version))
        outcome = servetune(
            "export", "export.from=run", f"export.target={name}", f"export.version={version}", f"out={out}"
        )
        assert outcome.code == 0, outcome.stderr
        files, script = json.loads((out / "provenance.json").read_text())["files"], out / "launch.sh"
        assert len(files) >= (1 if arm == "aggregated" or exporter.is_ours else 2)
        assert all(yaml.safe_load((out / file).read_text()) and file in script.read_text() for file in files)
        assert subprocess.run(["bash", "-n", script], check=False).returncode == 0

    def programs(config):
        head = Head("org/head", None) if config.draft.has_a_head else None
        return export_for(exporter, Deployment(config, head, "none"), exporter.newest).programs

    (config,) = configs(f"arm={arm}", "draft.path=org/head", device="cuda")
    default = default_settings(config)
    not_numbers = {"prefill_graphs": [64, 1024], "draft": "ngram", "draft_schedule": [[4, 5], [64, 2]]}
    others = [
        default.with_values({knob.name: not_numbers.get(knob.name) or 2 * value or True})
        for knob, value in default.items()
        if not knob.is_load
    ]
    for settings in (*others, default.with_graphs([3, 64], padding=True)):
        assert programs(settings.applied_to(config)) != programs(config), settings
