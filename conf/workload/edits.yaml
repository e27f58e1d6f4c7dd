# Small edits of functions from Python's standard library. An answer repeats much of its prompt.
name: edits
path: null
