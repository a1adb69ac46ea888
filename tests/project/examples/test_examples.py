"""Each example, through the command that the docs give."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from harness import BARE, ROOT, TESTS, append_records, assert_same_run, import_file

EXAMPLES = ROOT / "examples"
STORED = TESTS / "stored/c259f36"


def run_example(fork, name, flags, processes=1, **env):
    command = [EXAMPLES / "run.py", "--processes", processes, name, *BARE.split()]
    return fork.spawn(sys.executable, *command, *flags.split(), **env).finish()


def test_edits_in_a_fork_stay_and_its_other_files_follow_the_template(tmp_path):
    runner = import_file(EXAMPLES / "run.py")
    fork = tmp_path / "name"

    def update(text):
        (tmp_path / "fresh/part").mkdir(parents=True, exist_ok=True)
        for name in ("model.py", "part/data.py"):
            (tmp_path / "fresh" / name).write_text(text)
        runner.update(fork, tmp_path / "fresh")
        return [(fork / name).read_text() for name in ("model.py", "part/data.py")]

    fork.mkdir()
    (fork / "model.py").write_text("of unknown origin")
    assert update("first") == ["first", "first"]
    assert [path.read_text() for path in tmp_path.glob("name.old.*/model.py")] == ["of unknown origin"]
    (fork / "model.py").write_text("mine")
    assert update("second") == update("second") == ["mine", "second"]
    (fork / "model.py").unlink()
    assert update("third") == ["third", "third"]


def test_the_language_model_learns_its_text(fork):
    lines = ["один, два, три", "the quick brown fox jumps over it", "日本語の文です。はい、そうです"]
    (fork.folder / "text").write_text("\r\n".join(lines * 100), encoding="utf-8-sig")
    run_example(fork, "language_model", "--data text --context 36 --steps 150 --warmup-steps 5 --width 32 --lr 1e-2")
    last = fork.records()[-1]
    assert last["val/loss"] < 0.2
    assert set((fork.run_dir / last["sample"]).read_text(encoding="utf-8").splitlines()) & set(lines)


def test_fine_tuning_learns_with_two_rates_or_a_frozen_backbone(fork, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1])
    (backbone := transformers.ResNetModel(config)).save_pretrained(fork.folder / "net")
    (fork.folder / "net/preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.2, 0.2, 0.2]}'
    )
    # Of 7 validation images one is in the wrong folder, so a model that has learnt scores exactly 6/7.
    folders = {"train/red": "r" * 8, "train/blue": "b" * 8, "val/red": "rrrb", "val/blue": "bbb"}
    for folder, colours in folders.items():
        (fork.folder / "photos" / folder).mkdir(parents=True)
        for n, colour in enumerate(colours):
            Image.new("RGB", (20, 20), (200, 9 * n, 0) if colour == "r" else (0, 9 * n, 200)).save(
                fork.folder / "photos" / folder / f"{n}.png"
            )
    flags = "--data photos --backbone net --image-size 16 --steps 30 --micro-batch-size 3 --lr 0.02"
    run_example(fork, "fine_tune", flags)
    saved, pretrained = fork.checkpoint(), backbone.state_dict()
    assert fork.records()[-1]["val/accuracy"] == pytest.approx(6 / 7)
    head, body = (group["lr"] for group in saved["optimizer"]["param_groups"])
    assert head / body == pytest.approx(200)
    assert not all(torch.equal(saved["model"][f"backbone.{name}"], value) for name, value in pretrained.items())

    shutil.rmtree(fork.run_dir)
    fork.spawn(
        sys.executable,
        "runs/forks/fine_tune/train.py",
        *f"{flags} --out-dir run --freeze-backbone --warmup-steps 0".split(),
    ).finish()
    assert fork.records()[-1]["val/accuracy"] == pytest.approx(6 / 7)
    assert all(torch.equal(fork.checkpoint()["ema"][f"backbone.{name}"], value) for name, value in pretrained.items())


def test_the_video_model_beats_standing_still_and_reaches_wandb_as_video(fork, wandb_server):
    flags = "--steps 150 --warmup-steps 5 --image-size 12 --frames 5 --trackers wandb"
    run_example(fork, "video", flags, **wandb_server.env)
    last, sample = fork.records()[-1], wandb_server.rows()[-1]["sample"]
    assert last["val/loss"] < 0.7 * last["val/standing_still_loss"]
    assert sample["_type"] == "video-file"
    assert wandb_server.files[sample["path"]] == (fork.run_dir / last["sample"]).read_bytes()
    with Image.open(fork.run_dir / last["sample"]) as gif:
        assert gif.n_frames == 5


def test_the_gan_learns_and_is_scored_with_its_critic(fork):
    for name, shade in (("dark", 40), ("light", 210)):
        (fork.folder / "shades" / name).mkdir(parents=True)
        for n in range(10):
            Image.new("L", (8, 8), shade + 3 * n - 15).save(fork.folder / "shades" / name / f"{n}.png")
    run_example(fork, "gan", "--data shades --image-size 8 --width 8 --batch-size 16 --steps 200")
    last = fork.records()[-1]
    with Image.open(fork.run_dir / last["sample"]) as grid:
        assert np.asarray(grid).reshape(2, -1).mean(1) == pytest.approx([40, 210], abs=35)
    run_example(fork, "gan", "--eval-only --steps 200")
    assert fork.records("run/eval")[-1]["val/loss"] == last["val/loss"]


@pytest.fixture
def small_gan(fork):
    """The patch, on the model and data of the stored run."""
    import_file(EXAMPLES / "run.py").make_fork("gan", fork.folder)
    for name in ("model.py", "data.py"):
        shutil.copy(STORED / name, fork.folder)
    return fork


def test_a_stored_gan_goes_on_to_its_own_end(small_gan):
    expected = json.loads((STORED / "expected.json").read_text())["gan"]
    shutil.copytree(STORED / "gan", small_gan.run_dir)
    small_gan.train(expected["flags"], expected["processes"], base="")
    for part in ("model", "ema", "critic"):
        weights = {name: torch.tensor(values) for name, values in expected[part].items()}
        torch.testing.assert_close(dict(small_gan.checkpoint(8)[part]), weights, rtol=0, atol=1e-5)
    for record, then in zip(small_gan.records(), expected["records"], strict=True):
        assert {key: record[key] for key in then} == pytest.approx(then, abs=1e-5)


def test_a_critic_that_alone_overflows_in_fp16_waits_for_a_lower_scale_and_resumes_exactly(small_gan):
    small_gan.edit("model.py", "((guess * self.weight).tanh() -", "(1e3 * (guess * self.weight).half().tanh() -")
    small_gan.edit("model.py", "SGD(model.parameters(), lr, momentum=0.9,", "AdamW(model.parameters(), lr, fused=True,")
    flags = "--amp fp16 --steps 16 --log-every 1 --save-every 1 --keep 100 --weight-decay 0"
    small_gan.train(flags, 2)
    skipped = [record["skipped_steps"] for record in small_gan.records()]
    critics = [small_gan.checkpoint(step)["critic"]["weight"].item() for step in range(1, 17)]
    assert skipped[:4] == [1] * 4 and skipped[-1] == 0
    assert critics[:4] == [critics[0]] * 4 and critics[-1] != critics[-2]

    whole = small_gan.go_back_to(14)
    small_gan.train(flags, 2)
    assert_same_run(small_gan, whole, 16)
    assert small_gan.checkpoint(16)["critic"]["weight"].item() == critics[-1]


def test_mlflow_goes_on_as_one_run(fork):
    pytest.importorskip("mlflow")
    tracker = "examples.trackers.mlflow_tracker:track"
    for step in (1, 2):
        append_records(fork.run_dir, [step], **{"acc@1": 0.5, "broken": None, "sample": "config.json"})
        (fork.run_dir / "config.json").write_text(f'{{"train": {{"project": "shoes", "lr": {step}}}}}')
        fork.relay(tracker, PYTHONPATH=str(ROOT)).finish()
    fork.python("""
import mlflow
client = mlflow.MlflowClient("sqlite:///run/mlflow.db")
(run,) = client.search_runs([client.get_experiment_by_name("shoes").experiment_id])
assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")] == [(1, 1), (2, 2)]
assert (run.data.metrics["acc_1"], run.data.params["train.lr"]) == (0.5, "1")
""")
    assert list(fork.run_dir.glob("mlflow_artifacts/*/artifacts/samples/config.json"))


def test_the_curves_show_the_whole_run(fork):
    pytest.importorskip("matplotlib")
    for step in (1, 2):
        append_records(fork.run_dir, [step], **{"$\\oops{$": 1, "_hidden": 2, "broken": None, "val/loss": 5})
        fork.relay("examples.trackers.curves:track", PYTHONPATH=str(ROOT)).finish()
    drawn = (fork.run_dir / "curves.png").read_bytes()
    figure = import_file(EXAMPLES / "trackers/curves.py").draw_run(fork.run_dir)
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 1], [2, 2]], [[1, 5], [2, 5]]]
    assert [axes.get_title() for axes in figure.axes] == ["loss", "$\\oops{$", "_hidden"]
    assert drawn == (fork.run_dir / "curves.png").read_bytes()


def test_binding_reports_the_auroc_of_its_best_checkpoint_and_stops_early(fork):
    metrics = pytest.importorskip("sklearn.metrics")
    output = run_example(fork, "binding", "--patience 100", 2)
    data, model = (import_file(EXAMPLES / f"binding/{name}.py") for name in ("data", "model"))
    best, records = fork.checkpoint("best"), [r for r in fork.records() if "val/loss" in r]
    record = max(records, key=lambda r: r["val/dev/auroc"])
    assert best["step"] == record["step"] == records[-1]["step"] - 100 and "has stopped itself" in output

    net = model.build_model(model.ModelConfig(), best["info"])
    net.load_state_dict(best["ema"])
    for name, examples in data.build_datasets(data.DataConfig())[1].items():
        batch = data.build_collate(None, None)(examples)
        auroc = metrics.roc_auc_score(batch["labels"], net.score(batch["bases"]).detach())
        assert record[f"val/{name}/auroc"] == pytest.approx(auroc, abs=1e-4) and auroc > 0.9
