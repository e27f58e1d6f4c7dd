"""Config-driven experiments and autotuning for LLM serving.

The command line, the files it writes and `servetune.ops` are the public interface. All else is private.
"""

__version__ = "0.1.0"
