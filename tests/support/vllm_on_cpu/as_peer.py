"""Runs the script that `bench engine` has for vLLM, with the settings that the stand-ins need."""

import json
import runpy
import sys

ON_A_CPU = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 50_000_000,
    "compilation_config": {"custom_ops": ["none"]},
}

if __name__ == "__main__":
    _, script, mark, settings = sys.argv
    runpy.run_path(script)["main"](mark, json.loads(settings) | ON_A_CPU)
