"""A worker whose trials misbehave on request."""

import os
import time

from servetune.tuner.processes.loop import answer_calls


class Host:
    def __init__(self, report, connection):
        self.report, self.config = report, None

    def open_model(self, model):
        self.config = model

    def measure(self, trial, give_up_after_s):
        if trial == "die":
            os.kill(os.getpid(), 9)
        if trial == "raise":
            raise RuntimeError("illegal memory access")
        if trial == "hang":
            print("hanging", flush=True)
            time.sleep(600)
        self.report(0.5)
        return self.config, os.getpid()


if __name__ == "__main__":
    answer_calls(Host)
