"""`vllm bench serve` below and above the capacity that servetune found. Run it in vLLM's environment.

usage: python capacity_by_another_client.py RUN_FOLDER URL [REQUESTS]

RUN_FOLDER is that of `servetune capacity workload=synthetic`, whose lengths and limits the client is given.
"""

import json
import sys
from pathlib import Path

from serving_against_vllm import bench_serve

SHARES = (0.9, 1.2)  # of the capacity


def main(folder, url, requests="1200"):
    result = json.loads(Path(folder, "result.json").read_text())
    config, capacity = result["config"], result["capacity"]["rate"]
    workload, limits = config["workload"], config["goodput"]
    # Our lengths are spread below the longest, and vLLM's around their mean.
    mean = 1 - workload["length_spread"] / 2
    common = {
        "base_url": url,
        "model": config["model"]["path"],
        "dataset_name": "random",
        "temperature": 0,
        "random_input_len": round(mean * workload["prompt_tokens"]),
        "random_output_len": round(mean * workload["max_tokens"]),
        "random_range_ratio": (1 - mean) / mean,
        "goodput": [f"ttft:{limits['ttft_ms']}", f"tpot:{limits['tpot_ms']}"],
        "metric_percentiles": 90,
    }
    bench_serve(**common, num_prompts=32, seed=0)  # a warm-up
    for seed, share in enumerate(SHARES, 1):
        run = bench_serve(**common, num_prompts=requests, request_rate=share * capacity, seed=seed)
        good = run["request_goodput"] * run["duration"] / int(requests)
        latency = f"TTFT p90 {run['p90_ttft_ms']:.0f} ms, TPOT p90 {run['p90_tpot_ms']:.1f} ms"
        print(f"{share} of {capacity:.4g} a second: {good:.1%} good, {run['failed']} failed, {latency}")


if __name__ == "__main__":
    main(*sys.argv[1:])
