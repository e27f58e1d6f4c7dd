"""The tuner's own time between serving trials, and its peak memory. It takes the overrides of `tune`."""

import resource
import statistics
import sys
import time

from servetune.tuner import cli
from servetune.tuner.backends.builtin import BuiltinBackend

WINDOW = 200


def main(overrides):
    attempt, ended, gaps_ms, peaks_mb = BuiltinBackend.attempt, None, [], []

    def timed(*arguments, **options):
        nonlocal ended
        if ended:
            gaps_ms.append(1e3 * (time.perf_counter() - ended))
            peaks_mb.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
        outcome = attempt(*arguments, **options)
        ended = time.perf_counter()
        return outcome

    BuiltinBackend.attempt = timed
    code = cli.main(["tune", *overrides])
    for start in range(0, max(len(gaps_ms) - WINDOW + 1, 1), WINDOW):
        window = gaps_ms[start : start + WINDOW]
        print(
            f"trials {start} to {start + len(window)}: mean {statistics.mean(window):.0f} ms, median "
            f"{statistics.median(window):.0f} ms, peak memory {peaks_mb[start + len(window) - 1]:.0f} MB"
        )
    print(f"peak memory at the end: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
