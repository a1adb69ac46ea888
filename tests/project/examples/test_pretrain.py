"""examples/pretrain from end to end, with a tokenizer that is trained here."""

import json
import random
import shutil
import sys

import pytest

from harness import BARE, ROOT, Fork, assert_same_state, import_file

OFFLINE = {"HF_HUB_OFFLINE": "1"}
SMALL = "--tokenizer tokenizer --width 32 --depth 1 --context 24"
STORIES = "Anna Ben Clara David Emma Felix Grace Hugo had a small brown clever sleepy cat dog fox goat horse rabbit"
STORIES += " The ran to hid in slept near walked around the garden forest barn market castle Then took home ."


def save_tokenizer(folder):
    """Each of the generated stories' words is one token."""
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator([STORIES], tokenizers.trainers.WordLevelTrainer(special_tokens=["<end>", "<unknown>"]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(
        folder / "tokenizer"
    )


def with_shards(fork):
    """Four shards, in both formats. Some documents are longer than a sequence, and some are empty."""
    import pyarrow.parquet

    import_file(ROOT / "examples/run.py").make_fork("pretrain", fork.folder)
    save_tokenizer(fork.folder)
    (fork.folder / "shards").mkdir()
    rng = random.Random(0)
    for index in range(4):
        rows = [{"text": " ".join(rng.choices(STORIES.split(), k=rng.randrange(60)))} for _ in range(90)]
        if index % 2:
            table = pyarrow.Table.from_pylist(rows)
            pyarrow.parquet.write_table(table, fork.folder / f"shards/{index}.parquet", row_group_size=16)
        else:
            (fork.folder / f"shards/{index}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fork


def test_it_learns_the_stories_that_it_generates(fork):
    save_tokenizer(fork.folder)
    flags = f"{BARE} {SMALL} --steps 200 --batch-size 16 --lr 1e-2"
    output = fork.spawn(sys.executable, ROOT / "examples/run.py", "pretrain", *flags.split(), **OFFLINE).finish()
    assert "warning" not in output
    last = fork.records()[-1]
    assert last["val/loss"] < 1.2  # a guess among the 41 tokens scores 3.7
    assert last["train/tokens"] == 20 * 16 * 24
    assert last["perf/tokens_per_second"] == pytest.approx(24 * last["perf/examples_per_second"])
    assert "had a" in (fork.run_dir / last["sample"]).read_text()


def test_packing_resumes_exactly_and_on_other_processes(fork, tmp_path):
    flags = f"{SMALL} --data shards --val-documents 5 --steps 30 --batch-size 20 --lr 1e-3 --save-every 16"
    with_shards(fork).train(flags, **OFFLINE)
    assert fork.saved_steps() == [16, 30]
    assert all(lane["mark"] for lane in fork.checkpoint(16)["batches"]["stream"]["lanes"])
    assert fork.records()[-1]["epoch"] > 1

    for processes, tolerance in [(0, 0.0), (2, 1e-4)]:
        resumed = Fork(tmp_path / str(processes))
        shutil.copytree(fork.folder, resumed.folder, dirs_exist_ok=True)
        (resumed.run_dir / "checkpoints/step_00000030.pt").unlink()
        (resumed.run_dir / "checkpoints/best.pt").unlink()
        output = resumed.train(f"{flags} --workers 2", processes, **OFFLINE)
        assert "warning" not in output and "is not as it was" not in output
        assert_same_state(resumed.checkpoint(), fork.checkpoint(), tolerance)
