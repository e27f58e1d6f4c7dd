"""Writes the rows of `workload=edits`, from the standard library of the Python that runs it.

usage: python make_edits.py > functions.jsonl

The functions are drawn at random and copied as they are. No model has a part in the choice.
"""

import ast
import json
import random
import sysconfig
from pathlib import Path

ROWS = 200
INSTRUCTIONS = (
    "Rename this function from `{name}` to `{name}_v2`.",
    "Rename the parameter `{parameter}` to `given_{parameter}` in this function.",
    "Add type hints to the parameters of this function.",
    "Make this function raise ValueError if `{parameter}` is None.",
)


def functions():
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = file.read_text(encoding="utf-8")
        if "copyright" in source.lower() or "(c)" in source[:3000].lower():  # it may have terms of its own
            continue
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and node.args.args and not node.decorator_list:
                code = ast.get_source_segment(source, node) + "\n"
                if 400 <= len(code) <= 1200:
                    yield file.name, node.name, node.args.args[0].arg, code


def main():
    for number, (file, name, parameter, code) in enumerate(random.Random(0).sample(list(functions()), ROWS)):
        instruction = INSTRUCTIONS[number % len(INSTRUCTIONS)].format(name=name, parameter=parameter)
        instruction += " Reply with the whole function."
        print(json.dumps({"instruction": instruction, "code": code, "file": f"Lib/{file}"}))


if __name__ == "__main__":
    main()
