"""Each command's own help, and config files under either ending."""

import shlex
from pathlib import Path

import pytest

from servetune.tuner.cli.table import COMMANDS
from servetune.tuner.config.validation import EXPECTED


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_shows_its_own_keys_and_an_example_that_composes(name, servetune):
    shown = servetune(*name.split(), "--help")
    assert (shown.code, shown.stdout.startswith(f"usage: servetune {name} ")) == (0, True)
    assert all(f"  {key} " in shown.stdout for key in COMMANDS[name].keys)
    assert COMMANDS[name].keys.keys() - EXPECTED.keys() <= {"model", "draft", "workload", "backend"}
    example = [word for word in shlex.split(COMMANDS[name].example) if word != "-m"]
    single = [word.partition(",")[0] if "[" not in word else word for word in example]
    assert servetune(*name.split(), *single, "--cfg", "job").code == 0


@pytest.mark.parametrize("arguments", [["mine.yml"], ["mine"], ["mine", "-m"], ["outer"]], ids=" ".join)
def test_a_yml_file_is_read_as_a_yaml_file_is(arguments, configs):
    Path("mine.yml").write_text("defaults: [config, _self_]\nseed: 7")
    Path("outer.yaml").write_text("defaults: [mine]")
    assert configs("--config-dir", ".", "--config-name", *arguments)[0].seed == 7


@pytest.mark.parametrize(
    ("address", "has_the_file", "is_told"), [("local", 0, 1), ("local", 1, 0), ("a:1", 0, 0)]
)
def test_the_user_is_told_before_ray_asks_the_clouds(
    address, has_the_file, is_told, tmp_path, monkeypatch, capsys
):
    from servetune.tuner.backends.ray_start import tell_of_metadata_queries

    monkeypatch.setenv("HOME", str(tmp_path))
    if has_the_file:
        (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    tell_of_metadata_queries(address)
    assert ("metadata addresses" in capsys.readouterr().err) == is_told
