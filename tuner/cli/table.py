"""The commands. Each is a module of servetune.tuner.commands, with a function `run(invocation)`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    module: str
    summary: str
    is_tracked: bool = True  # it makes an MLflow run, and so does a sweep of it
    resumes: bool = False  # it may write to its earlier `out` again


COMMANDS = {
    "tune": Command(
        "tune",
        "Search tiles, graph list and serving knobs; confirm the winner; write best.yaml",
        resumes=True,
    ),
    "measure": Command("measure", "Run one configuration; with -m, sweep over several"),
    "compare": Command("compare", "Measure values of one variable in turns, and report the differences"),
    "diagnose": Command("diagnose", "Find the variable behind a drop in acceptance"),
    "export": Command(
        "export",
        "Write a run's config for TensorRT-LLM, vLLM or SGLang, with its launch command",
        is_tracked=False,
    ),
    "report": Command("report", "Write the HTML report of a run or a sweep again", is_tracked=False),
    "train-draft": Command("train_draft", "Train an EAGLE3 head for a target"),
    "export-draft": Command("export_draft", "Write a bundled head as a full checkpoint", is_tracked=False),
    "kv-size": Command("kv_size", "KV bytes per token on each rank, by head count", is_tracked=False),
    "bench gemm": Command("bench_gemm", "Time the MXFP8 GEMM beside cuBLAS and Marlin (needs a GPU)"),
    "bench engine": Command("bench_engine", "Time decode steps and a mixed workload"),
    "ui": Command("ui", "Start the MLflow UI on loopback", is_tracked=False),
    "sync": Command("sync", "Send MLflow the runs that it missed while it was down", is_tracked=False),
}
