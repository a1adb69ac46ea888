"""What the examples read, and their models, without the loop."""

import copy
import gzip
import json
import random
import socket
import sys

import pytest
import torch

from harness import ROOT, Job, import_file

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_text_is_read_as_saved_or_refused(tmp_path, encoding):
    data = import_file(EXAMPLES / "language_model/data.py")
    (tmp_path / "text").write_bytes("café\r\nnaïve and long\r".encode(encoding))
    config = data.DataConfig(str(tmp_path / "text"), 8)
    if not encoding.startswith("utf-8"):
        with pytest.raises(SystemExit, match="save it as UTF-8, or give its --encoding"):
            data.build_datasets(config)
        config.encoding = encoding
    assert data.build_datasets(config)[0] == ["café\n", "naïve an", "d long\n"]


def test_the_language_model_bounds_validation_and_trains_on_the_same(tmp_path):
    data = import_file(EXAMPLES / "language_model/data.py")
    lines = [f"{number:03d}\n" for number in range(200)]
    (tmp_path / "text").write_text("".join(lines))
    for bound, end in ((3, 193), (50, 200), (0, 190)):
        train, val, _ = data.build_datasets(data.DataConfig(str(tmp_path / "text"), 4, bound))
        assert (train, val) == (lines[:190], lines[190:end])


# examples/binding


@pytest.fixture
def binding():
    return import_file(EXAMPLES / "binding/data.py")


@pytest.fixture
def binding_model():
    pytest.importorskip("sklearn")
    torch.manual_seed(0)
    return import_file(EXAMPLES / "binding/model.py")


@pytest.mark.parametrize(
    "content",
    [
        b"sequence,label\nACGT,1\nGGNTA,0\n",
        b"sequence,label\nACGT,1.0e+00\nGGNTA,0.0e+00\n",
        b"\xef\xbb\xbfSequence;LABEL\r\nacgt;Yes\r\nggnta;no\r\n;\r\n",
        b"label\tnote\tsequence\rTRUE\tcaf\xe9, au lait\tACGU\rFALSE\t\tGGRTA",
        b'Peaks, 2024\n\nid, "sequence", label \n1, "AC\nGT", 1.0\n\n2, GGNTA , 0.0,\n',
    ],
)
def test_a_table_is_read_as_people_save_it(binding, tmp_path, content):
    (tmp_path / "table").write_bytes(content)
    assert binding.read_table(tmp_path / "table", binding.DataConfig()) == [("ACGT", 1), ("GGNTA", 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"seq,y\nACGT,1\n", "begins 'seq,y.*--sequence-column"),
        (b"sequence,label,label\nACGT,1,0\n", "once each"),
        ("sequence,label\nACGT,1\n".encode("utf-16"), "in UTF-8"),
        (b"title\nsequence,label\nACGT,1\nACGT,0.7\n", "line 4 has the label '0.7'"),
        (b"sequence,label\nACGT\n", "line 2 has the label ''"),
        (b"sequence,label\nACGT,0,7\n", "line 2 has more cells"),
        (b"sequence,label\nNA,1\n", "line 2 has no sequence"),
        (b"sequence,label\nMKLE,1\n", "line 2 has 'E'"),
        (b'sequence,label,note\nACGT,1,"open\nAAAA,0,\n', "check the quotes"),
        (b"sequence,label\nACGT,1\nAAAA,1\nACCA,1\n", "0 different sequences have the label 0"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(binding, tmp_path, content, message):
    (tmp_path / "table").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        binding.build_datasets(binding.DataConfig(str(tmp_path / "table")))


def test_each_set_has_both_labels_and_no_sequence_of_another(binding, tmp_path):
    rng = random.Random(0)
    rows = []
    for number in range(105):
        sequence = "".join(rng.choices("ACGT", k=20))
        opposite = "".join({"A": "T", "C": "G", "G": "C", "T": "A"}[base] for base in reversed(sequence))
        rows += [(strand, int(number < 5)) for strand in (sequence, sequence, opposite)]
    family = {sequence: number // 3 for number, (sequence, _) in enumerate(rows)}
    results = []
    for order in (rows, rows[::-1]):
        (tmp_path / "table").write_text("dna,binds\n" + "".join(f"{dna},{label}\n" for dna, label in order))
        results.append(binding.build_datasets(binding.DataConfig(str(tmp_path / "table"), "DNA", "binds")))
    assert results[0] == results[1]
    train, val, _ = results[0]
    sets = [train, val["dev"], val["test"]]
    assert sorted(train + val["dev"] + val["test"]) == sorted(rows)
    assert [sum(label for _, label in part) for part in sets] == [9, 3, 3]
    assert [len({family[sequence] for sequence, _ in part}) for part in sets] == [83, 11, 11]


def test_a_score_depends_on_neither_padding_nor_strand(binding, binding_model):
    model = binding_model.build_model(binding_model.ModelConfig(), {})
    collate = binding.build_collate(binding.DataConfig(), {})
    alone = model.score(collate([("AACGN", 1)])["bases"])
    padded = model.score(collate([("AACGN", 1), ("NCGTT", 1), ("ACGT" * 20, 0)])["bases"])
    torch.testing.assert_close(padded[:2], alone.expand(2))


# examples/pretrain

END, CONTEXT = 0, 5
WORDS = ["<end>", "<unknown>", *(f"w{number}" for number in range(2, 500))]


@pytest.fixture
def pretrain(tmp_path, monkeypatch):
    """Its data.py, with a tokenizer in tmp_path that turns w7 into 7. Nothing can reach the network."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    datasets = pytest.importorskip("datasets")
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it used the network"))
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.enable_truncation(8)  # as some published ones have it; it must not cut a document
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    return import_file(EXAMPLES / "pretrain/data.py")


def write_shards(folder):
    """Returns each shard's documents, as tokens. No token comes twice."""
    import pyarrow.parquet

    lengths = {"a.jsonl": [3, 6, 4, 23, 0, 1, 1, 2], "b[1].parquet": [4, 4, 1, 12, 2, 1], "c/d.jsonl.gz": [1]}
    (folder / "c").mkdir(parents=True)
    (folder / "._a.jsonl").write_text("what macOS leaves")
    numbers, shards = iter(range(2, 500)), []
    for name, sizes in lengths.items():
        shards.append([[next(numbers) for _ in range(size)] for size in sizes])
        rows = [{"text": " ".join(WORDS[n] for n in document), name[0]: 1} for document in shards[-1]]
        content = "".join(json.dumps(row) + "\r\n" for row in rows).encode("utf-8-sig")
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name, row_group_size=2)
        else:
            (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return shards


def build_stream(pretrain, tmp_path, **options):
    options = {"context": CONTEXT, "val_documents": 2, "tokenizer": str(tmp_path / "tokenizer")} | options
    return pretrain.build_datasets(pretrain.DataConfig(str(tmp_path / "shards"), **options))


def packed(documents):
    tokens = [END, *(token for document in documents for token in [*document, END])]
    return [tokens[start : start + CONTEXT + 1] for start in range(0, len(tokens) - 1, CONTEXT)]


@pytest.mark.parametrize(("bound", "held_out"), [(0, 0), (2, 2), (100, 4)])
def test_every_token_is_either_trained_or_validated_on(pretrain, tmp_path, bound, held_out):
    first, second, third = write_shards(tmp_path / "shards")
    train, val, _ = build_stream(pretrain, tmp_path, val_documents=bound)
    expected = [packed(first[held_out:]), packed(second), packed(third)]
    assert val == packed(first[:held_out])
    assert [list(train.shard(train.num_shards, index)) for index in range(3)] == expected
    assert list(train) == list(train) == [*expected[0], *expected[1], *expected[2]]


def test_packing_resumes_at_any_item_and_again_from_there(pretrain, tmp_path):
    write_shards(tmp_path / "shards")
    train, _, _ = build_stream(pretrain, tmp_path)
    whole = list(copy.copy(train))

    def read_on(state):
        stream = copy.copy(train)
        stream.set_epoch(1)
        stream.load_state_dict(json.loads(json.dumps(state)))
        states, items = [stream.state_dict()], []
        for item in stream:
            items.append(item)
            states.append(stream.state_dict())
        return items, states

    for done, state in enumerate(read_on(train.state_dict())[1]):
        items, states = read_on(state)
        assert items == whole[done:]
        for more, later in enumerate(states[:3]):
            assert read_on(later)[0] == whole[done + more :]

    train.load_state_dict(state)
    assert list(train) == []
    train.set_epoch(2)
    assert read_on(train.state_dict())[0] == list(train) == whole


def test_every_loader_worker_can_read_a_whole_shard(pretrain, tmp_path):
    _, second, _ = write_shards(tmp_path / "shards")
    train, _, _ = build_stream(pretrain, tmp_path)
    loader = torch.utils.data.DataLoader(
        [train.shard(3, 1)] * 2, batch_size=None, collate_fn=list, num_workers=2, multiprocessing_context="fork"
    )
    assert list(loader) == [packed(second)] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("z.jsonl", b'{"text": "w2"}\n{"text": "w3\n{"text": "w4"}\n', "JSON parse error"),
        ("z.jsonl", b'{"text": "w2"}\n{"text": "w', "JSON parse error"),
        ("z.jsonl", b'{"text": "caf\xe9"}\n', "cannot read"),
        ("z.jsonl", b'{"content": "w2"}\n', "fields are content.*--text-column"),
        ("z.jsonl", b'{"text": "w2"}\n{"text": null}\n', "document 2 of"),
        ("z.jsonl", b"", "is empty"),
        ("z.jsonl.gz", gzip.compress(b'{"text": "w2"}\n' * 9, mtime=0)[:-9], "cannot read"),
        ("z.parquet", b"PAR1 cut short", "cannot read"),
    ],
)
def test_a_bad_shard_is_named(pretrain, tmp_path, name, content, message):
    write_shards(tmp_path / "shards")
    (tmp_path / "shards" / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as refusal:
        list(build_stream(pretrain, tmp_path)[0])
    assert name in str(refusal.value)


def test_bad_flags_for_pretraining_are_named(pretrain, tmp_path):
    with pytest.raises(SystemExit, match="does not exist"):
        build_stream(pretrain, tmp_path)
    write_shards(tmp_path / "shards")
    with pytest.raises(SystemExit, match="cannot load the tokenizer"):
        build_stream(pretrain, tmp_path, tokenizer=str(tmp_path / "shards"))
    (tmp_path / "shards/a.jsonl").unlink()
    with pytest.raises(SystemExit, match=r"b\[1\]\.parquet.*--text-column"):
        build_stream(pretrain, tmp_path, text_column="content")


def test_padding_is_neither_learnt_nor_counted(pretrain, tmp_path):
    gpt = import_file(EXAMPLES / "pretrain/model.py")
    config = gpt.ModelConfig(tokenizer=str(tmp_path / "tokenizer"), context=CONTEXT)
    model = gpt.build_model(config, {"vocabulary": len(WORDS)})
    batch = pretrain.build_collate(pretrain.DataConfig(context=CONTEXT), {})([[7, 8, 9]])
    padded = model(batch)
    exact = model({"inputs": torch.tensor([[7, 8]]), "targets": torch.tensor([[8, 9]])})
    torch.testing.assert_close(padded["loss"], exact["loss"])
    assert batch["inputs"].shape == (1, CONTEXT) and padded["weight"] == float(padded["tokens"]) == 2
    assert gpt.save_sample(model, batch, tmp_path / "sample").read_text().startswith("w7 w8 w9")


def test_ranks_that_start_together_see_the_same_generated_shards(pretrain, tmp_path):
    source = "import data; print('lines', [len(p.read_text().splitlines()) for p in data.generate_shards().iterdir()])"
    env = {"PYTHONPATH": str(EXAMPLES / "pretrain")}
    jobs = [Job([sys.executable, "-c", source], tmp_path, env) for _ in range(3)]
    assert all(f"lines {[1000] * 8}" in job.finish() for job in jobs)
