"""The command line: commands, help and exit codes. Heavy imports wait, so that help is instant."""

import importlib
import re
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from servetune import __version__
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.urls import with_urls_redacted

DONE, FAILED, BAD_INPUT, GATE_FAILED, INTERRUPTED = 0, 1, 2, 3, 130

_COMMANDS = {
    "tune": "Search tiles, graph list and serving knobs; confirm the winner; write best.yaml",
    "measure": "Run one configuration; with -m, sweep over several",
    "compare": "Measure values of one variable in turns, and report the differences",
    "diagnose": "Find the variable behind a drop in acceptance",
    "export": "Write a run's config for TensorRT-LLM, vLLM or SGLang, with its launch command",
    "report": "Write the HTML report of a run or a sweep again",
    "train-draft": "Train an EAGLE3 head for a target",
    "export-draft": "Write a bundled head as a full checkpoint",
    "kv-size": "KV bytes per token on each rank, by head count",
    "bench gemm": "Time the MXFP8 GEMM beside cuBLAS and Marlin (needs a GPU)",
    "bench engine": "Time decode steps and a mixed workload",
    "ui": "Start the MLflow UI on loopback",
    "sync": "Send MLflow the runs that it missed while it was down",
}
_COMMAND_LINES = "\n".join(f"  {name:<14}{text}" for name, text in _COMMANDS.items())
_HELP = f"""\
usage: servetune COMMAND [Hydra flags] [key=value ...]

commands:
{_COMMAND_LINES}

examples:
  servetune tune
  servetune tune model=qwen3_8b model.random_weights=true model.quantization=mxfp8
  servetune tune workload.rate=20 goodput.ttft_ms=200 search.study=chat
  servetune measure model.path=/models/mine workload.path=prompts.jsonl
  servetune measure -m arm=aggregated,disaggregated draft=mha,gqa
  servetune measure gates.reference=RUN_FOLDER
  servetune compare compare.key=draft compare.values=[mha,gqa]
  servetune diagnose experiment=collapse
  servetune measure --config-dir RUN_FOLDER --config-name best
  servetune measure backend=vllm backend.url=http://HOST:8000 model.path=MODEL
  servetune export export.from=RUN_FOLDER export.target=vllm export.version=0.35.0
  servetune ui

flags:
  -m, --multirun                         Sweep over comma-separated values
  --cfg job                              Print every key with its value, and exit
  --config-dir DIR --config-name NAME    Start from DIR/NAME.yaml
  --hydra-help, --version

exit codes: 0 done, 1 the run failed, 2 bad input, 3 a gate failed, 130 interrupted"""


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(arguments):
        print(_HELP)
        return DONE
    if "--version" in arguments:
        print(f"servetune {__version__}")
        return DONE
    if not arguments:
        print(_HELP, file=sys.stderr)
        return BAD_INPUT
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _exit_code(lambda: _dispatch(arguments))
    except KeyboardInterrupt:
        print("servetune: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)


def _dispatch(arguments: list[str]) -> int:
    from servetune.tuner.cli.hydra_app import dispatch as hydra_app

    for command in _COMMANDS:
        words = command.split()
        if arguments[: len(words)] == words:
            codes = hydra_app.dispatch(command, arguments[len(words) :], _run_job)
            return min(filter(None, codes), default=DONE)
    raise BadInput(f"{arguments[0]!r} is not a command. Start with one of: {', '.join(_COMMANDS)}.")


def _run_job(command: str, config: Callable[[], dict[str, Any]]) -> int:
    def run() -> int:
        from servetune.tuner.config import auto

        given = config()
        auto.settle(given)  # most bad input is refused here, before the seconds that imports take
        importlib.import_module(f"servetune.tuner.commands.{re.sub('[ -]', '_', command)}").run(given)
        return DONE

    return _exit_code(run)


def _exit_code(work: Callable[[], int]) -> int:
    from servetune.tuner.trials.trial import GateFailed, RunFailed

    try:
        return work()
    except (BadInput, RunFailed) as error:
        print(f"servetune: error: {with_urls_redacted(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInput) else FAILED
    except GateFailed as failure:
        print(f"servetune: gate failed: {failure}", file=sys.stderr)
        return GATE_FAILED
    except Exception:  # a bug; the other jobs of a sweep still run
        print(with_urls_redacted(traceback.format_exc()), end="", file=sys.stderr)
        return FAILED
