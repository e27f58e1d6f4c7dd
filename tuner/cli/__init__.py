"""The command line."""

from servetune.tuner.cli.entry import main

__all__ = ["main"]
