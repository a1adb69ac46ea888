"""examples/classifier, on a tiny model and tokenizer that are made here."""

import csv
import json
import random
import sys

import pytest
import torch

from harness import BARE, ROOT, import_file

pytest.importorskip("datasets")
pytest.importorskip("sklearn")
transformers = pytest.importorskip("transformers")

CUES = {"NA": "red", "007": "green", "très bien": "blue"}
FILLERS = list("abcdefgh")
ROWS = [("None", "NA"), ('café, "x"\ny', "007"), ("12", "7")]
CSV = 'id,text,label\n1,None,NA\n2,"café, ""x""\ny",007\n3,12,7\n'
JSONL = "".join(json.dumps({"id": 1, "text": text, "label": label}) + "\n" for text, label in ROWS)


@pytest.fixture(scope="module")
def data():
    return import_file(ROOT / "examples/classifier/data.py")


def save_base(folder):
    """It has a head for five other classes, and is too short for the longest text."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CUES.values(), *FILLERS]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=12).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=12, num_labels=5, **sizes)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)


def test_it_learns_and_a_plain_pipeline_scores_what_the_run_reports(fork, data):
    save_base(fork.folder / "base")
    draws = random.Random(0)
    rows = []
    for label in draws.choices(list(CUES), [6, 3, 2], k=400):
        cue = CUES[label] if draws.random() < 0.85 else "red"  # some mistakes, so that F1 is not accuracy
        rows.append((" ".join([cue, *draws.choices(FILLERS, k=draws.randint(3, 14))]), label))
    with (fork.folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    flags = f"{BARE} --data rows.csv --base base --val-fraction 0.25 --steps 160 --lr 0.005 --micro-batch-size 11"
    command = [sys.executable, ROOT / "examples/run.py", "--processes", 2, "classifier", *flags.split()]
    fork.spawn(*command, HF_HUB_OFFLINE="1").finish()

    train, val, _ = data.build_datasets(data.DataConfig(str(fork.folder / "rows.csv"), val_fraction=0.25))
    assert sorted(train + val) == sorted(rows) and not dict(train).keys() & dict(val).keys()
    classify = transformers.pipeline("text-classification", str(fork.run_dir / "samples/step_00000160"), device="cpu")
    pairs = [(label, classify(text, truncation=True)[0]["label"]) for text, label in val]
    scores = [2 * pairs.count((name, name)) / sum(pair.count(name) for pair in pairs) for name in CUES]
    last = fork.records()[-1]
    assert last["val/accuracy"] == pytest.approx(sum(label == guess for label, guess in pairs) / len(pairs))
    assert last["val/macro_f1"] == pytest.approx(sum(scores) / len(scores))
    assert 0.8 < last["val/macro_f1"] < 1


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a [1].csv", CSV, ROWS),
        ("excel.csv", "\ufefftext;label\r\na, b;007\r\n\r\n;\r\nc;08\r\n", [("a, b", "007"), ("c", "08")]),
        ("typed.csv", 'text, label\n"a, b", e\u0301 \nc, "x, y"\n', [("a, b", "é"), ("c", "x, y")]),
        ("a.tsv", "label\ttext\n1\ta, b\n2\tc\n", [("a, b", "1"), ("c", "2")]),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n"), ROWS),
        ("numbers.jsonl", '{"text": "a", "label": 0}\n{"text": "b", "label": 1}', [("a", "0"), ("b", "1")]),
    ],
)
def test_a_file_is_read_as_it_was_meant(data, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    train, _, info = data.build_datasets(data.DataConfig(str(tmp_path / name), val_fraction=0))
    assert train == expected
    assert info == {"classes": sorted(label for _, label in expected)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\nwell, no,bad\nyes,good\n", "does not match"),
        ("a.csv", b"text,label\nyes,good\nwell, no,bad\n", "line 3"),
        ("a.csv", b'text,label\nyes,good\n"no,bad\nso,good\n', "unexpected end of data"),
        ("a.csv", b"text,label\ncaf\xe9,good\nno,bad\n", "UTF-8"),
        ("a.csv", b"review,label\nyes,good\nno,bad\n", "--text-key"),
        ("a.csv", b"text,label\nyes,good\nno\n", "example 2 .* lacks"),
        ("a.csv", b"text,label\nyes,good\n", "fewer than two classes"),
        ("a.jsonl", b'{"text": "a", "label": "x"}\n{"text": "b"}\n', "example 2 .* lacks"),
        ("a.jsonl", b'{"text": "a", "label": ["x"]}\n{"text": "b", "label": ["y"]}\n', "cannot read"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(data, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        data.build_datasets(data.DataConfig(str(tmp_path / name)))
