"""Config files that end in .yml, which Hydra has stopped reading."""

from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra registers its own again in each of a launcher's processes, unless this one has the same name."""

    def _normalize_file_name(self, filename: str) -> str:  # type: ignore[override]
        if filename.endswith((".yaml", ".yml")):
            return filename
        return f"{filename}.yaml" if Path(self.path, f"{filename}.yaml").is_file() else f"{filename}.yml"


def read_yml_files() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource
