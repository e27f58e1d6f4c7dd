"""The command line: help, and the choice of a command. Heavy imports wait, so that help is instant."""

import sys
from contextlib import ExitStack

from servetune import __version__
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base import interrupts
from servetune.tuner.base.disk import DiskFull
from servetune.tuner.cli.exit_codes import BAD_INPUT, DONE, FAILED, INTERRUPTED, exit_code_of, say_error
from servetune.tuner.cli.help import help_for
from servetune.tuner.cli.table import COMMANDS, command_in

_HELP_FLAGS = ("-h", "--help")


def main(argv: list[str] | None = None) -> int:
    """Without `argv` it is the whole program, and the process is expected to exit."""
    arguments = sys.argv[1:] if argv is None else argv
    if any(flag in arguments for flag in _HELP_FLAGS):
        text = help_for([word for word in arguments if word not in _HELP_FLAGS])
        sys.stdout.write(f"{text}\n")  # in one write, or `| head` would break the pipe
        return DONE
    if "--version" in arguments:
        print(f"servetune {__version__}")
        return DONE
    if not arguments:
        print(help_for([]), file=sys.stderr)
        return BAD_INPUT
    handlers = ExitStack()
    try:
        handlers.enter_context(interrupts.handled(until_exit=argv is None))
        code = _run(arguments)
        handlers.close()
        return code
    except KeyboardInterrupt:
        with handlers:  # they go while the interrupt is being handled, so that no later one is raised
            print("servetune: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        handlers.close()


def _run(arguments: list[str]) -> int:
    try:
        return exit_code_of(lambda: _dispatch(arguments))
    except DiskFull as full:
        say_error(full)
        return FAILED


def _dispatch(arguments: list[str]) -> int:
    from servetune.tuner.cli.hydra_app.dispatch import dispatch

    command = command_in(arguments)
    if not command:
        raise BadInput(f"{arguments[0]!r} is not a command. Start with one of: {', '.join(COMMANDS)}.")
    return min(filter(None, dispatch(command, arguments[len(command.split()) :])), default=DONE)
