"""The text of `--help`, for the program and for each command."""

from collections.abc import Sequence

from servetune.tuner.cli.table import COMMANDS, command_in

_EXAMPLES = """\
examples:
  servetune tune
  servetune tune model=qwen3_8b model.random_weights=true model.quantization=mxfp8
  servetune tune workload.rate=20 goodput.ttft_ms=200 search.study=chat
  servetune capacity goodput.ttft_ms=300 goodput.tpot_ms=20 capacity.demand=500
  servetune serve --config-dir RUN_FOLDER --config-name best
  servetune measure model.path=/models/mine workload.path=prompts.jsonl
  servetune measure -m arm=aggregated,disaggregated draft=mha,gqa
  servetune measure gates.reference=RUN_FOLDER
  servetune compare compare.key=draft compare.values=[mha,gqa]
  servetune diagnose experiment=collapse
  servetune measure --config-dir RUN_FOLDER --config-name best
  servetune measure backend=vllm backend.url=http://HOST:8000 model.path=MODEL
  servetune export export.from=RUN_FOLDER export.target=vllm export.version=0.35.0
  servetune ui"""
_FLAGS = """\
flags:
  -m, --multirun                         Sweep over comma-separated values
  --cfg job                              Print every key with its value, and exit
  --config-dir DIR --config-name NAME    Start from DIR/NAME.yaml or DIR/NAME.yml
  --hydra-help, --version"""
_EXIT_CODES = "exit codes: 0 done, 1 the run failed, 2 bad input, 3 a gate failed, 130 interrupted"


def help_for(words: Sequence[str]) -> str:
    """`bench` alone stands for each command that starts with it."""
    named = command_in(words)
    commands = [named] if named else [name for name in COMMANDS if name.split()[0] in words[:1]]
    return "\n\n".join([*(map(_of_a_command, commands) if commands else [_overview()]), _FLAGS, _EXIT_CODES])


def _overview() -> str:
    commands = "\n".join(f"  {name:<14}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: servetune COMMAND [Hydra flags] [key=value ...]\n"
        f"       servetune COMMAND --help\n\ncommands:\n{commands}\n\n{_EXAMPLES}"
    )


def _of_a_command(name: str) -> str:
    command = COMMANDS[name]
    usage = " ".join(filter(None, ("servetune", name, command.needs, "[Hydra flags] [key=value ...]")))
    width = max(map(len, command.keys)) + 2
    keys = "\n".join(f"  {key:<{width}}{meaning}" for key, meaning in command.keys.items())
    return (
        f"usage: {usage}\n\n{command.summary}.\n\nmain keys (docs/configuration.md has all):\n{keys}\n\n"
        f"example:\n  servetune {name} {command.example}"
    )
