"""Config-driven experiments and autotuning for LLM serving.

The command line and the files it writes are the public interface. Every module is private.
"""

__version__ = "0.1.0"
