"""What only a real device can show of the search: its faults, and the memory of its graphs."""

import pytest

from folders import SUPPORT
from servetune.runtime.engine.builder import EngineBuilder
from servetune.runtime.kv.cache import KVLayout
from servetune.tuner.worker.specs import engine_spec, model_spec

pytestmark = pytest.mark.gpu


def test_a_real_illegal_access_costs_one_trial(servetune, monkeypatch, mlflow_runs, result, device):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=":")
    monkeypatch.setenv("TILES_TIMED", "tally")
    monkeypatch.setattr("servetune.tuner.processes.worker.HOST_MODULE", "illegal_access_host")
    shape = ["bench.shapes=[[1024,1024,2]]", "bench.rows=[16]", "gemm.tiles=null"]
    outcome = servetune("bench", "gemm", *shape, "search.tile_trials=6", "out=run")
    assert outcome.code == 0, outcome.stderr
    trials = [run for run in mlflow_runs() if run.data.tags.get("stage") == "tile"]
    (failure,) = (run.data.tags["failure"] for run in trials if run.info.status != "FINISHED")
    print(failure)
    assert "illegal memory access" in failure
    assert (len(trials), result("run")["tiles"][0]["trials"]) == (6, 5)


def test_graph_memory_comes_out_of_the_kv_pool(configs, checkpoints, monkeypatch, device):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(KVLayout, "pages_that_fit", lambda layout, *_: 200_000_000 // layout.page_bytes)
    model = [f"model.path={checkpoints('llama')}", "engine.max_batch=1024", "engine.prefill_graphs=[]"]
    (config,) = configs(*model, "graphs.batch_sizes=[1,8,1024]", device="cuda")
    engines = EngineBuilder(model_spec(config))
    eager = config.changed({"graphs.batch_sizes": []})
    (without, _), (engine, capacity) = (engines.build(engine_spec(c, 1024)) for c in (eager, config))
    assert without.graph_bytes == 0
    assert without.kv.nbytes - engine.kv.nbytes >= engine.graphs.replays.pool_bytes > 0
    assert capacity == engine.kv.pools[0].pages * config.kv.page_size
    again, _ = engines.build(engine_spec(config, 1024))
    assert again.graphs.replays.pool_bytes == engine.graphs.replays.pool_bytes
    footprints = {shape.size: each for shape, each in engine.graphs.replays.footprints.items()}
    assert (
        0 < footprints[1].scratch_bytes < footprints[1024].scratch_bytes <= engine.graphs.replays.pool_bytes
    )
