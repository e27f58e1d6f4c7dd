"""What is computed again from stored measurements may differ in its last digit from one CPU to another."""

import json


def rounded(stored):
    return json.loads(json.dumps(stored), parse_float=lambda digits: float(f"{float(digits):.11g}"))
