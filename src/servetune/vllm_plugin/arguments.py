"""Tells the tuner what vLLM would make of a command line, by vLLM's own code and with no engine."""

import io
import json
import os
import sys
from contextlib import redirect_stderr
from typing import Any, NoReturn

from servetune.vllm_plugin.names import ANSWER_MARK


def answer_questions() -> NoReturn:
    """It lists the flags. Then each line of input is a list of arguments, and gets a mapping."""
    try:
        from vllm.entrypoints.common import cli_args
    except ImportError:
        from vllm.entrypoints.openai import cli_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve = cli_args.make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
    _say([flag for action in serve._actions for flag in action.option_strings])
    for line in sys.stdin:
        _say(_answer(parser, cli_args, json.loads(line)))
    os._exit(0)


def _answer(parser: Any, cli_args: Any, arguments: list[str]) -> dict[str, Any]:
    """A `refusal`, or else the tokens in the largest CUDA graph, as `graph_tokens`."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            parsed = parser.parse_args(["serve", *arguments])
        parsed.model = parsed.model_tag or parsed.model
        cli_args.validate_parsed_serve_args(parsed)
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
        return {"graph_tokens": config.compilation_config.max_cudagraph_capture_size}
    except SystemExit:
        return {"refusal": printed.getvalue().partition("error: ")[2].strip() or "its parser gave up"}
    except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
        problems = error.errors() if hasattr(error, "errors") else []  # pydantic's text quotes all its input
        texts = (
            " ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")]) for each in problems
        )
        return {"refusal": "; ".join(texts) or str(error) or type(error).__name__}
    except Exception:  # it says nothing of the arguments, so a start has to tell
        return {}


def _say(answer: object) -> None:
    os.write(1, f"\n{ANSWER_MARK}{json.dumps(answer)}\n".encode())
