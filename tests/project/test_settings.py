"""Whatever a run starts with comes back equal at its resume, or is refused at the start."""

import dataclasses
import enum
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pytest
import torch

from plumbing.records import plain
from plumbing.settings.configs import make_config, restore_config
from plumbing.settings.settling import settle_configs


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Inner:
    depth: int = 2
    root: Path = Path("a")


def config_with(kind, default):
    return dataclasses.make_dataclass("Config", [("value", kind, dataclasses.field(default_factory=lambda: default))])


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (list[str], "a red cat,a dog", ["a red cat", "a dog"]),
        (list[str], "['one, two', 'three']", ["one, two", "three"]),
        (list[str], "[x,y]", ["x", "y"]),
        (list[str], "[CLS],[SEP]", ["[CLS]", "[SEP]"]),
        (list[str], "[[CLS],(a)]", ["[CLS]", "(a)"]),
        (list[str], '["[MASK]"]', ["[MASK]"]),
        (str, "[MASK]", "[MASK]"),
        (list[int], "[5]", [5]),
        (list[str], "1,2", ["1", "2"]),
        (list[int], "5", [5]),
        (Sequence[int], "2,3", [2, 3]),
        (list[str], "'a,b'", ["a,b"]),
        (list[str], "{a,b}", ["a", "b"]),
        (list[Literal[1, 2]], "1", [1]),
        (Any, "5", "5"),
        pytest.param(list[int], str(list(range(4000))), list(range(4000)), id="long"),
        (str, "'None'", "'None'"),
        (str, "none", "none"),
        (str, "1e5", "1e5"),
        (bool, "False", False),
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
def test_a_flag_is_read_and_comes_back_at_a_resume(kind, text, expected):
    cls = config_with(kind, 0)
    config = make_config(cls, {"value": text}, {})
    assert config.value == expected and type(config.value) is type(expected)
    assert make_config(cls, {}, json.loads(json.dumps(plain(config)))) == config


@pytest.mark.parametrize(
    ("kind", "text"),
    [(int, "1.5"), (int, "inf"), (int, "nan"), (float, "true"), (Inner, '{"deep": 3}'), (torch.dtype, "float33")],
)
def test_a_value_that_does_not_fit_is_refused(kind, text):
    with pytest.raises(SystemExit, match="--value cannot be"):
        make_config(config_with(kind, 0), {"value": text}, {})


def test_one_item_in_brackets_is_refused_as_doubtful():
    with pytest.raises(SystemExit, match="with its brackets, or without"):
        make_config(config_with(list[str], 0), {"value": "[MASK]"}, {})


def with_fields(zoo, *fields):
    lines = "".join(f"    {field}\n" for field in fields)
    zoo.append("model.py", f"@dataclass\nclass ModelConfig(ModelConfig):\n{lines}")
    zoo.edit(
        "model.py",
        "    return Regressor(config)",
        "    open('seen', 'w').write(str(config))\n    return Regressor(config)",
    )


@pytest.mark.parametrize("field", ["lr: float = 2e-5", "steps: int = 50", "epochs: int = 3"])
def test_a_shared_field_with_two_defaults_is_refused(zoo, field):
    with_fields(zoo, field)
    for flags in ("--help", "--steps 1"):
        assert f"TrainConfig and ModelConfig share the flag --{field.split(':')[0]}, but" in zoo.refusal(flags, base="")


def test_a_shared_field_has_one_value_also_after_init_from(zoo):
    with_fields(zoo, "lr: float = 3e-3")
    zoo.train("--steps 1")
    zoo.train("--init-from run --out-dir second --steps 1", base="")
    config = zoo.checkpoint(1, "second")["config"]
    assert config["train"]["lr"] == config["model"]["lr"] == 0.05


def test_hiding_never_changes_what_a_resume_reads(zoo):
    with_fields(zoo, 'token: str = "cls"', 'corpus: str = ""', 'openai_key: str = ""', 'hf_token: str = "of-the-code"')
    secrets = "--openai-key sk-made0up0123456789 --hf-token made0up"
    output = zoo.train(f"--steps 2 --token mean --corpus corpus/token=bpe/part0 {secrets}")
    first = (zoo.folder / "seen").read_text()
    assert "--hf-token held a secret" in zoo.refusal("--openai-key sk-made0up0123456789")
    with pytest.raises(SystemExit, match="--hf-token held a secret"):
        restore_config(dataclasses.make_dataclass("Config", [("hf_token", str, "of-the-code")]), zoo.checkpoint(2))
    output += zoo.train(secrets)
    assert (zoo.folder / "seen").read_text() == first and "token='mean', corpus='corpus/token=bpe/part0'" in first
    assert "made0up" not in output and not any(b"made0up" in content for content in zoo.snapshot().values())


def test_a_field_that_would_not_come_back_is_refused(train, monkeypatch):
    monkeypatch.setitem(train.SECTIONS, "model", config_with(dict[Any, Any], None))
    with pytest.raises(SystemExit, match="a resume would read --value as another value"):
        settle_configs(train.SECTIONS, {"value": "{1: (2, 3)}"}, {"step": 0, "config": {}})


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
        assert "inner=Inner(depth=5), dtype=torch.float64" in output
