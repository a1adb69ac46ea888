"""Whatever a run starts with comes back equal at its resume, or is named at the start."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Any

import pytest
import torch

from plumbing.job import flags


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Inner:
    depth: int = 2
    root: Path = Path("a")


def config_with(kind, default):
    return dataclasses.make_dataclass("Config", [("value", kind, dataclasses.field(default_factory=lambda: default))])


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(flags, "warn", (said := []).append)
    return said


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (list[str], "a red cat,a dog", ["a red cat", "a dog"]),
        (list[str], "['one, two', 'three']", ["one, two", "three"]),
        (list[str], "[x,y]", ["x", "y"]),
        (tuple[int, ...], "2 3", (2, 3)),
        (tuple[float, float], "(0.9, 0.99)", (0.9, 0.99)),
        (list[list[int]], "[[1, 2], [3]]", [[1, 2], [3]]),
        (set[int], "3,1", {1, 3}),
        (dict[int, float], '{"1": 2}', {1: 2.0}),
        (int, "1e5", 100000),
        (int | None, "none", None),
        (torch.dtype, "bfloat16", torch.bfloat16),
        (torch.device, "cpu", torch.device("cpu")),
        (Colour, "blue", Colour.BLUE),
        (Inner, '{"depth": 3, "root": "b"}', Inner(3, Path("b"))),
        (list[Inner], '[{"depth": 3}]', [Inner(3)]),
    ],
)
def test_a_flag_is_read_and_comes_back_at_a_resume(warnings, kind, text, expected):
    cls = config_with(kind, 0)
    config = flags.make_config(cls, {"value": text})
    assert config.value == expected and type(config.value) is type(expected)
    assert flags.make_config(cls, json.loads(json.dumps(flags.plain_settings(config)))) == config
    flags.check_round_trip(config)
    assert not warnings


@pytest.mark.parametrize("text", ["1.5", "1e-1", "inf", "nan"])
def test_a_whole_number_must_be_whole(text):
    with pytest.raises(SystemExit, match="--value cannot be"):
        flags.make_config(config_with(int, 0), {"value": text})


def test_a_field_that_would_not_come_back_is_named(warnings):
    flags.check_round_trip(config_with(Any, None)(value={1: (2, 3)}))
    (warning,) = warnings
    assert "--value is {1: (2, 3)}, but a resume will read it as {'1': [2, 3]}" in warning


def test_a_nested_dataclass_and_a_dtype_resume(zoo):
    fields = """
@dataclass(frozen=True)
class Inner:
    depth: int = 2

@dataclass
class ModelConfig:
    inner: Inner = Inner()
    dtype: torch.dtype = torch.float32
"""
    zoo.edit("model.py", "@dataclass\nclass ModelConfig:\n", fields)
    zoo.edit("model.py", "    return Regressor(config)", "    print(config)\n    return Regressor(config)")
    first = zoo.train("""--steps 1e0 --inner '{"depth": 5}' --dtype float64""")
    for output in (first, zoo.train("--steps 2")):
        assert "inner=Inner(depth=5), dtype=torch.float64" in output and "warning:" not in output
