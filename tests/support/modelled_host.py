"""A worker with no model and no torch, whose times come from a formula. Whole studies on it take seconds.

MODELLED_HOST holds its settings as JSON. It writes each call that would use the device to the file `log`.
"""

import json
import math
import os
import random
import time
from collections import Counter
from pathlib import Path

from queues import Queue
from servetune.kernels.gemm.rules import why_illegal
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.scheduling.draft_schedule import length_at
from servetune.runtime.scheduling.request import Request, Round
from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.processes.services import DeviceService, ServingService, TextService, TileService
from servetune.tuner.search.serving.knobs import default_settings
from servetune.tuner.traffic.conversation import Conversation, Turn
from servetune.tuner.traffic.offers import offered
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Environment, GemmUse, KVUse, Measurement, RequestRecord, Steps
from servetune.tuner.trials.timings import GroupedSpeed, Replay, SizeCost
from servetune.tuner.trials.trial import Checkpoint, Loaded
from some_gpus import H100

GEMMS = ((Shape(1, 4096, 4096), 1), (Shape(1, 24576, 4096), 1))
EXPERTS = ((Shape(1, 3072, 2048, "nvfp4", 32, 0.5), 1),)
IN_FP8 = ((Shape(1, 4096, 4096, "fp8"), 1),)
VERSIONS = {
    "torch": "2.11",
    "triton": "3.6.0",
    "gemm_kernel": "abc",
    "grouped_kernel": "abc",
    "fp8_kernel": "abc",
}


def tile_us(shape, tile):
    """The deepest pipeline of a split in two is fastest."""
    return shape.n * shape.k / 2e6 * (1 + 1 / tile.stages + 0.1 * abs(tile.split_k - 2))


def step_ms(size, tiles):
    return 1 + size / 8 + sum(tile_us(shape, tile) - shape.n * shape.k / 1e6 for shape, tile in tiles) / 1e3


def prompts_of(config, shared):
    return [[1] * shared + [2 + n] * (400 - shared) for n in range(config.workload.requests)]


def rounds_of(accepted, tokens):
    return tuple(Round(position, accepted, 0) for position in range(1, tokens, 1 + accepted))


def settings_text(config):
    return str(default_settings(config))


class Host(DeviceService, TextService, ServingService, TileService):
    def __init__(self):
        self.settings = json.loads(os.environ["MODELLED_HOST"])
        self.node_lost = Path(self.settings["log"]).with_suffix(".lost")
        self.rng = random.Random(0)

    def _called(self, kind, what):
        line = f"{kind} {what}"
        with Path(self.settings["log"]).open("a") as log:
            log.write(json.dumps([os.getpid(), os.getppid(), kind, what]) + "\n")
        time.sleep(self.settings.get("seconds", 0))
        for text, fault in self.settings.get("faults", {}).items():
            if text in line:
                {
                    "abort": os.abort,
                    "hang": lambda: time.sleep(600),
                    "raise": lambda: 1 / 0,
                    "lose the node": self._lose_the_node,
                }[fault]()

    def _lose_the_node(self):
        """Once, and the workers that start after it are on another device."""
        if not self.node_lost.exists():
            self.node_lost.touch()
            os.kill(os.getppid(), 9)
            time.sleep(600)

    def claim(self, wanted):
        name = self.settings.get("device", "Modelled CPU")
        name = self.settings.get("device_by_gpu", {}).get(os.environ.get("CUDA_VISIBLE_DEVICES"), name)
        name = "Spare GPU" if self.node_lost.exists() else name
        gpu = H100 if "GPU" in name else None
        versions = VERSIONS | self.settings.get("versions", {})
        self.environment = Environment("builtin", "cuda" if gpu else "cpu", name, gpu, versions)
        return self.environment

    def gpu_ids(self):
        return [self.settings.get("gpu_id") or str(os.getpid())]

    def checkpoint(self, model):
        return Checkpoint("none", "modelled", model.revision or self.settings.get("commit"))

    def head_commit(self, draft):
        return None

    def conversations(self, config):
        raise NotImplementedError

    def own_eval(self, config):
        raise NotImplementedError

    def encode(self, model, text):
        raise NotImplementedError

    def load(self, config):
        if "precisions" in self.settings:
            self._called("load", config.model.quantization)
        return Loaded(self.gemms(config), None, "prompts")

    def gemms(self, config):
        by_format = {"none": (), "mxfp8": GEMMS, "nvfp4": GEMMS[:1] + EXPERTS, "fp8": IN_FP8}
        return by_format[config.model.quantization]

    def bench_grouped(self, shape, tile, activations):
        return GroupedSpeed(shape, tile_us(shape, tile), 9.0, 20.0, shape.active * shape.matrix_bytes)

    def decode(self, model, outputs):
        return None

    def size_costs(self, trial):
        self._called("sizes", f"{settings_text(trial.config)} {len(trial.tiles)}")
        sign = -1 if self.settings.get("tuned_tiles_slow_a_step") else 1
        tiles = sign * (step_ms(0, trial.tiles) - 1)
        sizes = trial.config.graphs.batch_sizes
        return {
            size: SizeCost(
                step_ms(size, ()) + tiles + self._draft_ms(trial.config, size, size), 10**6, size * 10**6, 0.1
            )
            for size in sizes
        }

    def _draft_ms(self, config, batch, size):
        """The setting `drafting` holds the most that each draft accepts. Without it, drafts are free."""
        drafts = length_at(config.draft.steps, batch)
        return drafts * (size**2 / 60 + 0.01) if "drafting" in self.settings else 0

    def _accepted(self, config, drafts):
        return min(drafts, self.settings.get("drafting", {}).get(config.draft.name, drafts))

    def copy_bandwidth(self):
        return 2500.0

    def compile(self, tiles):
        assert not any(why_illegal(tile, shape, "bf16", H100) for shape, tile in tiles)

    def time(self, shape, tile, activations):
        self._called("tile", f"{shape} {tile}")
        wrong = self.settings.get("wrong_tile") == str(tile)
        return Failure("WrongResult: 7 elements far off") if wrong else tile_us(shape, tile)

    def replay(self, config, shapes, tiles):
        contenders = dict.fromkeys(("tuned", "default", "native", "cublas_bf16", "floor"), 1.0)
        return Replay(*(dict.fromkeys(config.bench.rows, contenders) for _ in range(2)), None)

    def measure(self, trial, give_up_after_s):
        config, knobs = trial.config, default_settings(trial.config)
        self._called("measure", str(knobs))
        count, tokens, sizes = config.workload.requests, config.workload.max_tokens, knobs.batch_sizes
        reach = min(knobs["max_batch"], count if trial.offer else knobs["concurrency"], count)
        histogram = {batch: 1 + 3 * (batch % 3 == 0) for batch in range(1, reach + 1)}
        histogram[reach] += count * tokens // reach
        replays, milliseconds = Counter(), 0
        host_ms = {batch: batch * self.settings.get("host_ms_per_row", 0) for batch in histogram}
        for batch, steps in histogram.items():
            size = next((s for s in sizes if s == batch or (s > batch and knobs.padding)), None)
            replays[size] += steps
            step = step_ms(size or 8 * batch + 16, trial.tiles) + self._draft_ms(config, batch, size or batch)
            step = max(step, host_ms.get(batch, 0))
            accepted = self._accepted(config, length_at(config.draft.steps, batch)) * (
                "drafting" in self.settings
            )
            milliseconds += steps * step / (1 + accepted)
        factor, agreement = self.settings.get("precisions", {}).get(config.model.quantization, (1, None))
        milliseconds *= factor
        prompts = prompts_of(trial.loaded_config, self.settings.get("shared_prefix", 0))
        is_reused = config.kv.prefix_cache and self.settings.get("shared_prefix")
        long_steps = {self.settings["long_prompts"]: count} if "long_prompts" in self.settings else {}
        milliseconds *= (
            0.8 if 0 < max(long_steps, default=0) <= max([0, *config.engine.prefill_graphs]) else 1
        )
        milliseconds *= (0.8 if is_reused else 1) * self.settings.get("slowdown", 1)
        seconds = milliseconds / 1e3 * math.exp(self.rng.gauss(0, self.settings.get("noise", 0.001)))
        if seconds > 2 * give_up_after_s:
            return Failure("too slow", pruned=True)
        latency = step_ms(reach, ()) * (tokens - 1) / 1e3
        wait = (1 + knobs["prefill_chunk"] / 1024) / 1e3
        times = seconds - latency - wait, seconds - latency, seconds
        accepted = self._accepted(config, config.draft.tokens) - bool(
            is_reused and config.fault == "stale_draft_page"
        )
        rounds = rounds_of(accepted, tokens) if config.draft.tokens else ()
        all_times = [times] * count
        if trial.offer:
            all_times = self._queued(trial, wait, seconds * reach / count)
        return Measurement(
            config.draft.tokens,
            tuple(
                RequestRecord(prompts[n % count], [2] * tokens, *times, n, rounds)
                for n, times in enumerate(all_times)
            ),
            Steps(histogram, {s: n for s, n in replays.items() if s}, count, 0, 0, long_steps, host_ms),
            GemmUse("none", "none", None, (), ()),
            KVUse(1, 1, 1, 0, 1.0, 1),
            self.environment,
            {
                "memory_gb": 1,
                "graph_memory_mb": len(sizes) + max(sizes, default=0),
                "capture_s": len(sizes) / 10,
                **({"logit_agreement": agreement} if agreement else {}),
            },
            len(config.gpus),
            config.goodput,
        )

    def _queued(self, trial, prefill_s, seconds):
        """Each place in the batch is a slot of a queue. The setting `request_s` fixes its time."""
        config, offer = trial.config, trial.offer
        self._called("offer", [offer.rate, offer.count, offer.draw])
        one = Conversation((Turn(Request([1], max_tokens=1)),))
        _, arrivals = offered([one] * config.workload.requests, config.workload, config.seed, offer)
        queue = Queue(
            config.engine.max_batch, self.settings.get("request_s", seconds), 0, config.goodput.ttft_ms
        )
        sent, starts, ends = queue.times(offer, arrivals, [queue.seconds] * offer.count)
        return list(zip(sent, [start + prefill_s for start in starts], ends, strict=True))


if __name__ == "__main__":
    answer_calls(lambda *_: [Host()])
