"""The load generator against a server that has no work to do.

usage: python tests/benchmarks/client_ceiling.py [CLIENT_PROCESSES ...]

The server sends a request's first token at once, so TTFT is the client's own time and the loopback's. In the
paced rows it then sends a token every 10 ms, as an engine would. In the others it does not wait.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from aiohttp import web

TOKENS, STEP_S, SERVER_PROCESSES = 256, 0.01, max(len(os.sched_getaffinity(0)) // 2 - 1, 1)
PACED = {"workload.rate": 220, "workload.requests": 4400}  # 56,320 tokens/s are on offer
FLAT_OUT = {"workload.concurrency": 128, "workload.requests": 2000}


def event(**content):
    return f"data: {json.dumps(content)}\n\n".encode()


TOKEN = event(choices=[{"text": " word", "finish_reason": None}])
END = event(choices=[{"text": " word", "finish_reason": "length"}], usage={"completion_tokens": TOKENS})


async def complete(request):
    is_paced = "paced" in request.path
    await request.read()
    response, loop = web.StreamResponse(), asyncio.get_running_loop()
    await response.prepare(request)
    start = loop.time()
    for number in range(1, TOKENS):
        await response.write(TOKEN)
        await asyncio.sleep(start + number * STEP_S - loop.time() if is_paced else 0)
    await response.write_eof(END + b"data: [DONE]\n\n")
    return response


def serve(port):
    app = web.Application()
    app.router.add_post("/{pace}/v1/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, reuse_port=True, backlog=4096, print=None, access_log=None)


def measure(folder, url, processes, workload):
    out = Path(tempfile.mkdtemp(dir=folder), "run")
    settings = {
        **{"model.path": folder, "home": folder, "out": out, "backend.url": url, **workload},
        **{
            "backend.client_processes": processes,
            "workload.name": "synthetic",
            "workload.max_tokens": TOKENS,
        },
    }
    command = [
        sys.executable,
        "-m",
        "servetune",
        "measure",
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return json.loads((out / "result.json").read_text())


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for _ in range(SERVER_PROCESSES):
        multiprocessing.Process(target=serve, args=(port,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"vocab_size": 32000}))
        for processes in sys.argv[1:] or ["1", "null"]:
            for pace, workload in (("paced", PACED), ("flat-out", FLAT_OUT)):
                found = measure(folder, f"http://127.0.0.1:{port}/{pace}", processes, workload)
                shown = {
                    key: round(found["metrics"][key], 2)
                    for key in ("output_tok_s", "ttft_ms_p50", "ttft_ms_p99")
                }
                print(
                    pace,
                    f"client_processes={processes}",
                    shown,
                    [w["code"] for w in found["warnings"]],
                    flush=True,
                )


if __name__ == "__main__":
    main()
