"""Our plugin, made visible to a vLLM that has an environment of its own."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import servetune


@contextmanager
def with_our_plugin(environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Only servetune itself goes on the path, since the packages beside it would displace vLLM's."""
    with TemporaryDirectory(prefix="servetune-plugin-") as folder:
        Path(folder, "servetune").symlink_to(Path(servetune.__file__).parent)
        (record := Path(folder, f"servetune-{servetune.__version__}.dist-info")).mkdir()
        (record / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: servetune\nVersion: {servetune.__version__}\n"
        )
        (record / "entry_points.txt").write_text(
            "[vllm.general_plugins]\nservetune = servetune.vllm_plugin.entry:register\n"
        )
        changed = {"PYTHONPATH": os.pathsep.join(filter(None, [folder, environment.get("PYTHONPATH")]))}
        if "VLLM_PLUGINS" in environment:  # it loads no plugin that this leaves out
            changed["VLLM_PLUGINS"] = f"{environment['VLLM_PLUGINS']},servetune".lstrip(",")
        yield {**environment, **changed}
