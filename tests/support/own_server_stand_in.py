"""The mock engine behind `servetune serve`'s command line. Its log begins with what it was given."""

import argparse
import json
from pathlib import Path

import yaml
from aiohttp import web

from mock_engine import Behaviour, Engine
from servetune.tuner.processes.gpu_lock import lock_gpus

parser = argparse.ArgumentParser()
parser.add_argument("--config-dir", type=Path)
parser.add_argument("--config-name")
parser.add_argument("overrides", nargs="*")
given = parser.parse_args()
config = yaml.safe_load((given.config_dir / given.config_name).read_text())
overrides = dict(override.split("=", 1) for override in given.overrides)
table = config["gemm"]["tiles"]
tiles = None if table in (None, "shipped") else json.loads((given.config_dir / table).read_text())
print(json.dumps({"config": config, "tiles": tiles}), flush=True)
with lock_gpus(["0"] if overrides["device"] == "cuda" else []):
    engine = Engine(Behaviour(drafts=0))
    web.run_app(engine.app(), host=overrides["serve.host"], port=int(overrides["serve.port"]))
