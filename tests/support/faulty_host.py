"""A worker whose trials misbehave on request."""

import os
import time

from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.processes.services import ServingService


class Host(ServingService):
    def __init__(self, report):
        self.report, self.config = report, None

    def load(self, config):
        self.config = config

    def size_costs(self, trial):
        raise NotImplementedError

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
    answer_calls(lambda report, _: [Host(report)])
