"""The running job's config as plain values, and Hydra's errors as our messages."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.table import BACKENDS
from servetune.tuner.base.files import absolute
from servetune.tuner.base.text import as_typed, literal, quoted
from servetune.tuner.cli.hydra_app.credentials import without_secrets
from servetune.tuner.cli.overrides import key_of
from servetune.tuner.config.capabilities import Offered
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.tree import ENGINE_SECTIONS, Tree
from servetune.tuner.config.validation import unknown_key
from servetune.tuner.exports.engines import EXPORTERS


def given_config(values: Mapping[str, Any]) -> GivenConfig:
    backends = {name: entry.capabilities for name, entry in BACKENDS.items()}
    return GivenConfig(without_secrets(values), Offered(backends, EXPORTERS))


def typed_overrides() -> list[str]:
    """The running job's. Reading them plainly would resolve `${oc.env:...}`, and so reveal what it hides."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return overrides


def recompose(key: str, value: object, named_in: str) -> dict[str, Any]:
    """The running job's config, with another value for a key or another option for a group.

    A tile table is found relative to the config file that sets `named_in`.
    """
    hydra = HydraConfig.get()
    overrides = [override for override in typed_overrides() if key_of(override) != key]
    if key == "gemm.tiles":
        value = _tile_table(value, named_in, overrides)
    if not key.startswith(ENGINE_SECTIONS):
        overrides.append(f"{key}={quoted(literal(value)) if isinstance(value, str) else as_typed(value)}")
    with explained():
        composed = _loader().load_configuration(hydra.job.config_name, overrides, RunMode.RUN)
        with open_dict(composed):
            del composed["hydra"]
        values = plain_values(composed, overrides)
    if key.startswith(ENGINE_SECTIONS):  # nothing follows from these, and their values may be mappings
        Tree(values).set(key, value)
    return values


def plain_values(composed: DictConfig, overrides: list[str]) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    gemm = values.get("gemm")
    if isinstance(gemm, dict) and "tiles" in gemm:
        gemm["tiles"] = _tile_table(gemm["tiles"], "gemm.tiles", overrides)
    return values


def _tile_table(value: object, key: str, overrides: list[str]) -> object:
    if not isinstance(value, str) or value == "shipped":
        return value
    return str(absolute(_folder_that_sets(key, overrides) / Path(value).expanduser()))


def _loader() -> ConfigLoaderImpl:
    """For the running job, which a launcher may have sent to a process that has no Hydra of its own."""
    search_path = ConfigSearchPathImpl()
    for source in HydraConfig.get().runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    return ConfigLoaderImpl(search_path)


def _folder_that_sets(key: str, overrides: list[str]) -> Path:
    """The folder of the last config file that sets `key`; for the command line, the current folder."""
    if key in map(key_of, overrides):
        return Path()
    hydra, loader = HydraConfig.get(), _loader()
    for default in reversed(
        loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN).defaults
    ):
        loaded = loader.repository.load_config(str(default.config_path))
        if loaded and loaded.path.startswith("file://"):
            within = key.removeprefix(f"{default.package}.")
            if OmegaConf.select(loaded.config, within, throw_on_resolution_failure=False) is not None:
                return Path(loaded.path.removeprefix("file://"), str(default.config_path)).parent
    return Path()


@contextmanager
def explained() -> Iterator[None]:
    """Hydra's own messages suggest mends that do not apply here, or run to a page."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group and error.options:
            raise BadInput(
                f"{group}: {option!r} is not valid. Use one of {', '.join(error.options)}."
            ) from None
        first_line = str(error).splitlines()[0].split(". Check")[0]
        raise BadInput(f"{first_line}. Check --config-dir and --config-name.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        if unknown := re.match(r"Could not override '([^']*)'\.\s+To append to your config", str(error)):
            raise unknown_key(unknown[1]) from None
        causes = (str(cause).split("\nSee http")[0] for cause in (error, error.__cause__) if cause)
        raise BadInput("The config cannot be read: " + " ".join(": ".join(causes).split())) from None
