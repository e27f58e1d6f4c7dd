"""The command line: help, and the choice of a command. Heavy imports wait, so that help is instant."""

import signal
import sys

from servetune import __version__
from servetune.runtime.base.errors import BadInput
from servetune.tuner.cli.exit_codes import BAD_INPUT, DONE, INTERRUPTED, exit_code_of
from servetune.tuner.cli.table import COMMANDS

_COMMAND_LINES = "\n".join(f"  {name:<14}{command.summary}" for name, command in COMMANDS.items())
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
        return exit_code_of(lambda: _dispatch(arguments))
    except KeyboardInterrupt:
        print("servetune: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)


def _dispatch(arguments: list[str]) -> int:
    from servetune.tuner.cli.hydra_app.dispatch import dispatch

    for command in COMMANDS:
        words = command.split()
        if arguments[: len(words)] == words:
            return min(filter(None, dispatch(command, arguments[len(words) :])), default=DONE)
    raise BadInput(f"{arguments[0]!r} is not a command. Start with one of: {', '.join(COMMANDS)}.")
