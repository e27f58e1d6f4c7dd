"""Trials on Ray, and sweeps through Hydra's launchers. The cluster counts three GPUs that do not exist."""

import json
import os
import secrets
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

import forked
from forked import is_alive, wait_until

pytestmark = pytest.mark.thorough

on_the_cluster = pytest.mark.xdist_group("ray")
QUICK = ["search.confirm_repeats=2", "search.finalists=1"]
SMALL = ["workload.requests=4", "workload.concurrency=3", "workload.max_tokens=4"]


@contextmanager
def free_cluster(**variables):
    import ray

    ray.init(os.environ["SERVETUNE_TEST_RAY"], runtime_env={"env_vars": variables})
    try:
        wait_until(lambda: ray.available_resources().get("GPU") == 3)
        yield f"cluster.address={os.environ['SERVETUNE_TEST_RAY']}"
    finally:
        ray.shutdown()


def modelled_cluster():
    return free_cluster(
        **{name: os.environ[name] for name in ("PYTHONPATH", "MODELLED_HOST", "SERVETUNE_LOCK_DIR")}
    )


@pytest.mark.services
@on_the_cluster
@pytest.mark.exhaustive
def test_a_real_study_on_ray_and_postgres_loses_nothing_when_a_worker_is_killed(
    servetune, checkpoints, heads, postgres, mlflow_runs, result
):
    import psutil

    def actors():
        return [
            p
            for p in psutil.process_iter(["cmdline"])
            if "ray::Worker.call" in " ".join(p.info["cmdline"] or ())
        ]

    with free_cluster() as cluster:
        pass
    server, experiment = os.environ["SERVETUNE_TEST_MLFLOW"], secrets.token_hex()
    stores = [f"search.storage={postgres}", f"tracking.uri={server}", f"tracking.experiment={experiment}"]
    model = [f"model.path={checkpoints('llama')}", f"draft.path={heads / 'gqa'}", "workload.max_tokens=12"]
    arguments = [cluster, "cluster.workers=2", *stores, *model, *QUICK, "search.trials=12", "out=run"]
    command = forked.start("tune", *arguments, with_stores=False)
    wait_until(lambda: Path("output.txt").exists() and "trial 2:" in Path("output.txt").read_text())
    wait_until(lambda: any(actor.kill() is None for actor in actors()))
    command.join()
    output, stored = Path("output.txt").read_text(), result("run")
    assert (command.exitcode, "A worker was lost" in output) == (0, True), output
    assert (len(stored["trials"]), [trial for trial in stored["trials"] if "failure" in trial]) == (12, [])
    runs = mlflow_runs(uri=server, experiment=experiment)
    stages = Counter(run.data.tags.get("stage") for run in runs)
    lengths = {trial["draft_length"] for trial in stored["trials"] if "metrics" in trial}
    assert (stages["default"], stages["serving"], stages["control"]) == (1, 11, len(lengths))
    assert stored["mlflow_run_id"] in {run.info.run_id for run in runs}
    assert "w0rd" not in output + json.dumps(stored) + str([run.to_dictionary() for run in runs])
    assert not list(Path("servetune-home").glob("*.db"))


@pytest.mark.services
@on_the_cluster
def test_each_gpu_gets_a_worker_and_the_contest_stays_on_one(modelled, result):
    modelled.set(device="Modelled GPU", seconds=0.03, faults={"chunk 512": "abort"})
    with modelled_cluster() as cluster:
        space = ["model.quantization=mxfp8", "search.tile_trials=5", "search.trials=7"]
        assert "Ray workers: 3" in modelled("tune", cluster, *space, *QUICK, "out=run").stderr
    actors = {
        kind: [actor for _, actor, its, _ in modelled.entries() if its == kind]
        for kind in ("tile", "measure")
    }
    assert [len(set(actors["tile"])), len(set(actors["measure"][1:8])), len(set(actors["measure"][8:]))] == [
        3,
        3,
        1,
    ]
    assert (len(set(modelled.calls("tile")[:20])), len(set(modelled.calls("measure")[1:8]))) == (20, 7)
    assert all(("failure" in trial) == (trial["prefill_chunk"] == 512) for trial in result("run")["trials"])
    wait_until(lambda: not any(is_alive(pid) for pid, *_ in modelled.entries()))


@pytest.mark.services
@on_the_cluster
def test_timings_from_different_gpu_models_are_never_mixed(modelled, result):
    modelled.set(device_by_gpu={"0": "Old GPU", "1": "New GPU", "2": "Old GPU"})
    with modelled_cluster() as cluster:
        modelled("tune", cluster, code=None).assert_refused("'New GPU', 'Old GPU' cannot be mixed")
    with modelled_cluster() as cluster:
        modelled(
            "tune",
            cluster,
            "cluster.device=New GPU",
            "cluster.workers=1",
            "search.trials=4",
            *QUICK,
            "out=run",
        )
    assert result("run")["environment"]["device"] == "New GPU"
    assert len({actor for _, actor, _, _ in modelled.entries()}) == 1


@pytest.mark.services
@on_the_cluster
def test_a_lost_worker_is_not_replaced_by_an_unlike_one(modelled, result):
    modelled.set(device="Modelled GPU", seconds=0.03, faults={"chunk 512": "lose the node"})
    with modelled_cluster() as cluster:
        outcome = modelled("tune", cluster, "cluster.workers=2", "search.trials=8", *QUICK, "out=run")
    assert "Going on with 1 workers: a worker on Modelled GPU was replaced by an unlike one" in outcome.stderr
    trials = result("run")["trials"]
    assert (len(trials), any(trial["prefill_chunk"] == 512 and "metrics" in trial for trial in trials)) == (
        8,
        True,
    )


@pytest.mark.parametrize(
    "launcher",
    ["joblib", "submitit_local", pytest.param("ray", marks=[pytest.mark.services, on_the_cluster])],
)
@pytest.mark.exhaustive("submitit")
def test_a_sweep_runs_through_each_launcher(launcher, servetune, checkpoints, result, mlflow_runs):
    address = [f"hydra.launcher.ray.init.address={os.environ.get('SERVETUNE_TEST_RAY')}"] * (
        launcher == "ray"
    )
    sweep = [
        "-m",
        f"hydra/launcher={launcher}",
        *address,
        "seed=1,-1",
        "out=sweep",
        "search.trials=2",
        *QUICK,
    ]
    command = forked.start("tune", f"model.path={checkpoints('llama')}", *SMALL, *sweep)
    command.join()
    assert command.exitcode == 2, Path("output.txt").read_text()  # that of the job with the bad seed
    assert result("sweep/0")["mlflow_run_id"] in {run.info.run_id for run in mlflow_runs()}
