"""Each example, through the command that the docs give."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness import BARE, ROOT, Fork, append_records, assert_same_run, example_runner, import_file, without_timings

EXAMPLES = ROOT / "examples"


def run_example(fork, name, flags, processes=1, **env):
    command = [example_runner(), "--processes", processes, name, *BARE.split()]
    return fork.spawn(sys.executable, *command, *flags.split(), **env).finish()


def patched_fork(folder, name):
    import_file(example_runner()).make_fork(name, (fork := Fork(folder)).folder)
    return fork


@pytest.mark.slow
def test_the_language_model_learns_its_text(fork):
    lines = ["один, два, три", "the quick brown fox jumps over it", "日本語の文です。はい、そうです"]
    (fork.folder / "text").write_text("\r\n".join(lines * 100), encoding="utf-8-sig")
    run_example(fork, "language_model", "--data text --context 36 --steps 150 --warmup-steps 5 --width 32 --lr 1e-2")
    last = fork.records()[-1]
    assert last["val/loss"] < 0.2
    assert set((fork.run_dir / last["sample"]).read_text(encoding="utf-8").splitlines()) & set(lines)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "cp1252"])
def test_text_is_read_as_saved_or_refused(tmp_path, encoding, newline):
    data = import_file(EXAMPLES / "language_model/data.py")
    (tmp_path / "text").write_text("café\nnaïve and long\n", encoding=encoding, newline=newline)
    config = data.DataConfig(str(tmp_path / "text"), 8)
    if not encoding.startswith("utf-8"):
        with pytest.raises(SystemExit, match="save it as UTF-8, or give its --encoding"):
            data.build_datasets(config)
        config.encoding = encoding
    assert data.build_datasets(config)[0] == ["café\n", "naïve an", "d long\n"]


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_video_model_beats_standing_still_and_reaches_wandb_as_video(fork, wandb_server):
    flags = "--steps 150 --warmup-steps 5 --image-size 12 --frames 5 --trackers wandb"
    run_example(fork, "video", flags, **wandb_server.env)
    last, sample = fork.records()[-1], wandb_server.rows()[-1]["sample"]
    assert last["val/loss"] < 0.7 * last["val/standing_still_loss"]
    assert sample["_type"] == "video-file"
    assert wandb_server.files[sample["path"]] == (fork.run_dir / last["sample"]).read_bytes()
    with Image.open(fork.run_dir / last["sample"]) as gif:
        assert gif.n_frames == 5


@pytest.mark.slow
def test_the_gan_learns_and_resumes_exactly(fork, tmp_path):
    for name, shade in (("dark", 40), ("light", 210)):
        (tmp_path / "shades" / name).mkdir(parents=True)
        for n in range(10):
            Image.new("L", (8, 8), shade + 3 * n - 15).save(tmp_path / "shades" / name / f"{n}.png")
    flags = f"--data {tmp_path}/shades --image-size 8 --width 8 --batch-size 16 --micro-batch-size 3"
    flags += " --steps 200 --lr 1e-3 --max-grad-norm 0 --save-every 180"
    run_example(fork, "gan", flags, 2)
    with Image.open(fork.run_dir / fork.records()[-1]["sample"]) as grid:
        assert np.asarray(grid).reshape(2, -1).mean(1) == pytest.approx([40, 210], abs=35)

    resumed = patched_fork(tmp_path / "resumed", "gan")
    shutil.copytree(fork.run_dir, resumed.run_dir)
    (resumed.run_dir / "checkpoints/step_00000200.pt").unlink()
    resumed.train(flags, 2, base=BARE)
    assert_same_run(resumed, fork, 200)
    torch.testing.assert_close(resumed.checkpoint(200)["critic"], fork.checkpoint(200)["critic"], rtol=0, atol=0)


@pytest.mark.slow
def test_fsdp_matches_the_plain_run_across_a_change_of_process_count(tmp_path):
    plain, sharded = Fork(tmp_path / "plain", ROOT), patched_fork(tmp_path / "sharded", "fsdp")
    flags = "--image-size 8 --width 16 --depth 2 --sample-steps 2 --batch-size 72 --micro-batch-size 12 --lr 1e-2"
    flags += " --warmup-steps 0 --decay-fraction 0 --log-every 2 --eval-every 6 --keep 1 --max-grad-norm 0.3 --amp off"
    plain.train(f"{flags} --steps 12", base=BARE)
    run_example(sharded, "fsdp", f"{flags} --steps 6", 2)
    run_example(sharded, "fsdp", f"{flags} --steps 12", 3)
    for record, expected in zip(without_timings(sharded.records()), without_timings(plain.records()), strict=True):
        assert record == pytest.approx(expected, abs=1e-4)
    assert sharded.records()[-1]["train/loss"] < sharded.records()[0]["train/loss"]
    saved = sharded.checkpoint(12)
    assert "sharded" in saved["ema"]["position"] and "sharded" in saved["optimizer"]["state"][0]["exp_avg"]
    named = {saved["shards"], sharded.checkpoint("best")["shards"]}
    assert {path.name for path in (sharded.run_dir / "checkpoints/shards").iterdir()} == named


def test_a_sharded_checkpoint_runs_no_code(tmp_path):
    class RunsCode:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(RunsCode()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        import_file(EXAMPLES / "fsdp/sharding.py").PlainReader(tmp_path).read_metadata()


@pytest.mark.slow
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
        append_records(fork.run_dir, [step], **{"$\\oops{$": 1, "_hidden": 2, "broken": None})
        fork.relay("examples.trackers.curves:track", PYTHONPATH=str(ROOT)).finish()
    drawn = (fork.run_dir / "curves.png").read_bytes()
    figure = import_file(EXAMPLES / "trackers/curves.py").draw(fork.run_dir)
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 1], [2, 2]]
    assert [axes.get_legend().get_texts()[0].get_text() for axes in figure.axes] == ["loss", "$\\oops{$", "_hidden"]
    assert drawn == (fork.run_dir / "curves.png").read_bytes()


@pytest.mark.slow
def test_a_sharded_run_of_the_first_release_goes_on_to_its_own_end(tmp_path):
    """format_1_fsdp was stored by that release on two processes, and must never be made again."""
    stored = Path(__file__).parent / "format_1_fsdp"
    fork = patched_fork(tmp_path / "sharded", "fsdp")
    shutil.copytree(stored / "run", fork.run_dir)
    fork.train("--steps 8", 2, base="--out-dir run --device cpu")
    expected = json.loads((stored / "last_record.json").read_text())
    assert {key: fork.records()[-1][key] for key in expected} == pytest.approx(expected, abs=1e-5)

    fork.train("--init-from run --out-dir second --eval-only", 2, base="--device cpu --image-size 8")
    assert list(fork.folder.glob("second/eval/*.png"))


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.slow
def test_binding_reports_the_auroc_of_its_best_checkpoint_and_stops_early(fork, processes):
    metrics = pytest.importorskip("sklearn.metrics")
    output = run_example(fork, "binding", "--patience 100", processes)
    data, model = (import_file(EXAMPLES / f"binding/{name}.py") for name in ("data", "model"))
    best, records = fork.checkpoint("best"), [r for r in fork.records() if "val/loss" in r]
    record = max(records, key=lambda r: r["val/dev/auroc"])
    assert best["step"] == record["step"] == records[-1]["step"] - 100 and "has stopped itself" in output

    net = model.build_model(model.ModelConfig(), best["info"])
    net.load_state_dict(best["ema"])
    for name, examples in data.build_datasets(data.DataConfig())[1].items():
        batch = data.build_collate(None, None)(examples)
        auroc = metrics.roc_auc_score(batch["labels"], net.score(batch["bases"]).detach())
        assert record[f"val/{name}/auroc"] == pytest.approx(auroc, abs=1e-4) and auroc > 0.8
