"""Writes the rows of `workload=edits`, from the standard library of the Python that runs it.

usage: python make_edits.py > functions.jsonl
       python make_edits.py COUNT > prompts.jsonl

The functions are drawn at random and copied as they are. No model has a part in the choice. With a count, it
writes a file of that many prompts, each on another function, and draws on packages and methods too.
"""

import ast
import json
import random
import sys
import sysconfig
import textwrap
from pathlib import Path

ROWS = 200
INSTRUCTIONS = (
    "Rename this function from `{name}` to `{name}_v2`.",
    "Rename the parameter `{parameter}` to `given_{parameter}` in this function.",
    "Add type hints to the parameters of this function.",
    "Make this function raise ValueError if `{parameter}` is None.",
)


def functions(is_wide):
    library = Path(sysconfig.get_path("stdlib"))
    for file in sorted(library.glob("**/[a-z]*.py" if is_wide else "[a-z]*.py")):
        if {"test", "tests", "site-packages"} & set(file.parts):
            continue
        source = file.read_text(encoding="utf-8")
        if "copyright" in source.lower() or "(c)" in source[:3000].lower():  # it may have terms of its own
            continue
        module, lines = ast.parse(source), source.split("\n")
        for node in ast.walk(module) if is_wide else module.body:
            if isinstance(node, ast.FunctionDef) and node.args.args and not node.decorator_list:
                if is_wide:
                    code = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno])) + "\n"
                else:
                    code = ast.get_source_segment(source, node) + "\n"
                if 400 <= len(code) <= 1200:
                    yield file.name, node.name, node.args.args[0].arg, code


def main(prompts=None):
    drawn = random.Random(0).sample(list(functions(is_wide=bool(prompts))), prompts or ROWS)
    for number, (file, name, parameter, code) in enumerate(drawn):
        instruction = INSTRUCTIONS[number % len(INSTRUCTIONS)].format(name=name, parameter=parameter)
        instruction += " Reply with the whole function."
        row = {"instruction": instruction, "code": code, "file": f"Lib/{file}"}
        print(json.dumps({"prompt": f"{instruction}\n\n```python\n{code}```"} if prompts else row))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
