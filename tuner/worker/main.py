from servetune.tuner.worker.host import Host
from servetune.tuner.worker.loop import answer_calls

if __name__ == "__main__":
    answer_calls(Host)
