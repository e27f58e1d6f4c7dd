"""Our GEMM as a contender inside vLLM, with tiles for the shapes that vLLM's own layers have."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.builtin import open_local
from servetune.tuner.base.files import write, write_json
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.given_tiles import TileSource, table_of
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.engine.knobs import busiest
from servetune.tuner.search.serving.tile_plan import TilePlan
from servetune.tuner.search.tiles.space import shapes_to_tune
from servetune.tuner.search.tiles.trials import as_tiles, copy_bandwidth, search_tiles
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.trials.failure import succeeded
from servetune.tuner.trials.measurement import Measurement

_MOST_ROWS = 256  # beyond them, the plugin widens the weights for cuBLAS
_TUNED = TypeAdapter(tuple[TilePlan, dict[str, Any]])  # with the table


class OurGemm:
    def __init__(self, job: Job[Any], baseline: Measurement) -> None:
        assert job.study
        limits, config = baseline.live_limits, job.config
        self._job, self._gemms = (
            job,
            [(Shape(1, n, k), count) for n, k, count in (limits.gemms if limits else ())],
        )
        self._most_rows = min(busiest(baseline) * (1 + baseline.draft_length), _MOST_ROWS)
        self._file = config.home / "tiles" / f"{job.study.id}.json"
        # A baseline that runs our GEMM has its tiles, and shares its server with other trials.
        is_wanted = config.search.tile_trials and not (
            config.search.only_space or config.backend.uses_our_gemm
        )
        self._tunes = bool(is_wanted and self._gemms and config.device == "cuda")
        self.plan = TilePlan()

    def with_tiles(self, config: Config) -> Config:
        is_ours = self._tunes and config.backend.uses_our_gemm
        return config.changed({"gemm.tiles": str(self._file)}) if is_ours else config

    def tune_tiles_for(self, config: Config) -> None:
        """Once in a study, and between two servers, since it needs the GPU."""
        if config.gemm.tiles == self._file and not self.plan.tuned:
            self.plan, table = succeeded(
                self._job.once(StudyStep("tiles"), _TUNED, self._tune), "The tile search"
            )
            self._file.parent.mkdir(exist_ok=True)
            write_json(self._file, table)

    def copy_table(self, config: Config, name: str) -> bool:
        """To the run's folder, if this config runs on the tuned tiles."""
        if config.gemm.tiles != self._file:
            return False
        self.tune_tiles_for(config)
        write(self._job.config.out / name, self._file.read_text())
        return True

    def _tune(self, keep: Callable[[Any], None]) -> tuple[TilePlan, dict[str, Any]]:
        job, config = self._job, self._job.config
        job.backend.stop_server()
        with open_local(BackendRequest(config, "cuda")) as pool:  # the job holds this GPU's lock already
            environment = pool.backends[0].environment
            assert environment.gpu
            given = TileSource(config).usable({shape for shape, _ in self._gemms}, environment)
            on_our_runtime = replace(job, pool=pool, environment=environment, given_tiles=given)
            rows = {min(1 << power, self._most_rows): 1 for power in range(self._most_rows.bit_length() + 1)}
            tuned = search_tiles(on_our_runtime, shapes_to_tune(self._gemms, rows), environment.gpu, 0.5)
            plan = TilePlan(tuple(tuned), copy_gb_s=copy_bandwidth(on_our_runtime))
        foreign = {
            shape: origin for shape, origin in given.foreign.items() if shape not in dict(as_tiles(tuned, ()))
        }
        found = plan, table_of(as_tiles(tuned, given.tiles), "bf16", environment, foreign).plain()
        keep(found)
        return found
