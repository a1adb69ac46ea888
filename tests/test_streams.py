"""The stream classes by themselves. The ranks of a job are played one after another, in this process."""

import io
import json
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

import psutil
import pytest
import torch

from harness import TESTS, Fork, assert_same_run, assert_same_state, import_file
from plumbing.data.sources import CATCHING_UP, Loaded, Loading
from plumbing.data.streams import TrainingStream, ValidationStream, probe, training, validation
from plumbing.data.streams.lanes import count_lanes
from plumbing.job.scope import Scope

data = import_file(TESTS / "streams/data.py")
KINDS = [kind for kind in data.KINDS if kind not in ("endless", "list")]
WITH_EXACT_STATE = ["stateful", "jsonl", "parquet", "map", "batched_map", "filter", "interleave", "mixture"]


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    Scope.current.said.clear()


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Four shards of 120 examples."""
    folder = tmp_path_factory.mktemp("shards")
    data.write_shards(folder, [120] * 4)
    return folder


def collate(items):
    return [(item["number"], item.get("noise"), random.random()) for item in items]


def loading(batch_size=12, micro_batch_size=6, workers=0, seed=0):
    return Loading(seed, batch_size, micro_batch_size, collate, workers, pin=False, ahead=4)


def numbers(batches):
    return [number for batch in batches for number, _, _ in batch]


@dataclass
class Run:
    batches: list = field(default_factory=list)  # in the order of their numbers
    steps: int = 0
    state: dict | None = None
    epoch: float | None = None


def train(build, steps, after=None, ranks=1, **settings):
    """Goes on from a checkpoint, if given one."""
    after = after or Run()
    examples = len(numbers(after.batches))
    streams, batches = [], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "WORLD_SIZE", ranks)
        for rank in range(ranks):
            patch.setattr(training, "RANK", rank)
            random.seed()  # what was drawn before must not matter
            stream = TrainingStream(build(), loading(**settings))
            stream.first(3 + 20 * rank)
            if after.state:
                stream.load_state_dict(after.state)
            for loaded in stream.read(len(after.batches), examples, steps):
                if isinstance(loaded, Loaded):
                    stream.trained_on(loaded)
                    assert loaded.number not in batches and loaded.size == len(loaded.batch)
                    batches[loaded.number] = loaded.batch
            streams.append(stream)
        patch.setattr(training, "from_every_rank", lambda _: [(each.places, each.has_changed) for each in streams])
        whole = after.batches + [batches[len(after.batches) + index] for index in range(len(batches))]
        return Run(whole, after.steps + steps, through_a_file(stream.state_dict()), stream.epoch(len(numbers(whole))))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def validate(build, ranks=1, **settings):
    loaded = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(validation, "WORLD_SIZE", ranks)
        for rank in range(ranks):
            patch.setattr(validation, "RANK", rank)
            loaded += filter(None, ValidationStream(build(), loading(**settings), "val").read())
    batches = {each.number: each.batch for each in loaded}
    assert len(batches) == len(loaded) and all(number <= -2 for number in batches)
    return batches


def builder(kind, folder):
    return lambda: data.KINDS[kind](folder)


def expected_numbers(kind, total):
    return [number for number in range(total) if kind != "filter" or number % 3]


# The guarantees, for each kind of stream


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_has_each_example_once_whoever_reads_it(kind, shards, capsys):
    expected = expected_numbers(kind, 480)
    build, steps = builder(kind, shards), len(expected) // 20
    alone = train(build, steps, batch_size=20, micro_batch_size=10)
    assert sorted(numbers(alone.batches)) == expected
    together = train(build, steps, ranks=2, workers=2, batch_size=20, micro_batch_size=10)
    assert together.batches == alone.batches
    said = capsys.readouterr().out
    assert "warning" not in said
    assert ("again up to its place" in said) == (kind not in WITH_EXACT_STATE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_goes_on_exactly_with_other_ranks_and_workers(kind, shards, capsys):
    build = builder(kind, shards)
    settings = {"batch_size": 14, "micro_batch_size": 7}
    last = 2 if kind == "generator" else 30  # into a later epoch, where there is one
    run = train(build, 1, **settings)
    run = train(build, 21, run, ranks=2, **settings)
    run = train(build, last, run, workers=2, **settings)
    run = train(build, 10, run, **settings)
    whole = train(build, run.steps, **settings)
    assert run.batches == whole.batches
    assert run.epoch == whole.epoch
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "generator"])
def test_validation_has_each_example_once_whoever_reads_it(kind, tmp_path):
    data.write_shards(tmp_path, [40, 3, 1, 38])
    alone = validate(builder(kind, tmp_path))
    assert sorted(numbers(alone.values())) == expected_numbers(kind, 82)
    assert validate(builder(kind, tmp_path), ranks=3, workers=1) == alone
    assert validate(builder(kind, tmp_path), ranks=9) == alone


@pytest.mark.parametrize("kind", ["shuffle", "shuffled_tar"])
def test_a_shuffle_is_new_in_each_epoch(kind, tmp_path):
    data.write_shards(tmp_path, [60])
    seen = numbers(train(builder(kind, tmp_path), 10).batches)
    assert sorted(seen[:60]) == sorted(seen[60:]) == list(range(60))
    assert list(range(60)) != seen[:60] != seen[60:]


def test_the_seed_orders_the_shards_and_no_draw_comes_twice(tmp_path):
    data.write_shards(tmp_path, [12] * 8)
    one, other = (train(builder("map", tmp_path), 16, seed=seed).batches for seed in (0, 1))
    assert numbers(one) != numbers(other)
    draws = [draw for batch in one for _, *both in batch for draw in both]
    assert len(set(draws)) == len(draws) == 2 * 16 * 12


def test_what_was_only_read_ahead_is_in_no_checkpoint(shards):
    build = builder("stateful", shards)
    stream = TrainingStream(build(), loading(workers=2))
    loaded = list(islice(filter(None, stream.read(0, 0, 30)), 50))
    for each in loaded[:46]:
        stream.trained_on(each)
    saved = Run([each.batch for each in loaded[:46]], 23, stream.state_dict())
    assert train(build, 7, saved).batches == train(build, 30).batches


# What a resume costs


class Counting:
    """Endless, and it notes every example that is made."""

    def __init__(self, made):
        self.made, self.position = made, 0

    def __iter__(self):
        for number in count(self.position):
            self.made.append(number)
            self.position = number + 1
            yield {"number": number}


class CountingWithState(Counting):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("steps", [10, 2000])
def test_a_resume_with_state_does_not_read_the_past(steps):
    made = []
    saved = train(lambda: CountingWithState(made), steps)
    made.clear()
    resumed = train(lambda: CountingWithState(made), 1, saved)
    assert numbers(resumed.batches) == list(range(12 * (steps + 1)))
    assert len(made) < 200  # the checks at the start, a few dozen before the place, and the step


def test_a_resume_of_a_hugging_face_stream_does_not_map_the_past(tmp_path):
    data.write_shards(tmp_path, [3000])
    mapped = []

    def build():
        return data.KINDS["jsonl"](tmp_path).map(lambda item: mapped.append(item["number"]) or item)

    saved = train(build, 200)
    mapped.clear()
    assert numbers(train(build, 1, saved).batches) == list(range(2412))
    assert len(mapped) < 200


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_without_state_shows_that_it_moves(workers, monkeypatch, capsys):
    monkeypatch.setattr(training, "SECONDS_BETWEEN_SIGNS", 0)
    stream = TrainingStream(Counting([]), loading(workers=workers))
    stream.load_state_dict(train(lambda: Counting([]), 20).state)
    *signs, first, _ = filter(None, stream.read(40, 240, 1))
    assert len(signs) >= 10 and set(signs) == {CATCHING_UP}
    assert numbers([first.batch]) == list(range(240, 246))
    assert "up to its place: " in capsys.readouterr().out


class StateOfObjects(CountingWithState):
    def state_dict(self):
        return super().state_dict() | {"file": Path("somewhere")}


class StateOfObjectsLater(CountingWithState):
    def state_dict(self):
        return super().state_dict() | ({"file": Path("somewhere")} if self.position > 50 else {})


class StateThatLagsLater(CountingWithState):
    def state_dict(self):
        return {"position": min(self.position, 50)}


class StateThatIsKept(CountingWithState):
    """It hands out the dict that it goes on changing."""

    def __iter__(self):
        self.live = {}
        for item in super().__iter__():
            self.live["position"] = self.position
            yield item

    def state_dict(self):
        return getattr(self, "live", {"position": 0})


@pytest.mark.parametrize("kind", [StateOfObjects, StateOfObjectsLater, StateThatLagsLater, StateThatIsKept])
def test_a_state_that_cannot_be_trusted_still_resumes_exactly(kind, capsys):
    resumed = train(lambda: kind([]), 5, train(lambda: kind([]), 20))
    assert numbers(resumed.batches) == list(range(300))
    said = capsys.readouterr().out
    assert ("plain values" in said) == (kind is StateOfObjects)
    assert "warning" not in said


# Shards, lanes and epochs


@pytest.mark.parametrize(
    ("shards", "cuts", "lanes"),
    [(1, 8, 1), (3, 8, 2), (8, 8, 8), (7, 1, 7), (10, 1, 5), (10, 4, 4), (1024, 1, 8), (1024, 8, 64), (1024, 128, 128)],
)
def test_the_number_of_lanes(shards, cuts, lanes):
    assert count_lanes(shards, cuts) == lanes


@pytest.mark.parametrize("kind", ["jsonl", "tar", "sharded"])
def test_fewer_shards_than_readers(kind, tmp_path, capsys):
    data.write_shards(tmp_path, [60, 60])
    run = train(builder(kind, tmp_path), 10, ranks=4, workers=2, micro_batch_size=3)
    assert sorted(numbers(run.batches)) == list(range(120))
    said = capsys.readouterr().out
    assert said.count("skip each other's examples") == said.count("uses 1 of its 2 workers") == 1


def test_many_shards_are_all_read_before_one_comes_again(tmp_path):
    data.write_shards(tmp_path, [12] * 48)
    seen = numbers(train(builder("tar", tmp_path), 96, micro_batch_size=12).batches)
    assert sorted(seen[:576]) == sorted(seen[576:]) == list(range(576))


@pytest.mark.parametrize("kind", ["tar", "stateful"])
def test_the_examples_of_short_and_long_shards_come_equally_often(kind, tmp_path, capsys):
    data.write_shards(tmp_path, [230, 1, 0, 9])
    build = builder(kind, tmp_path)
    early = train(build, 15, micro_batch_size=3)
    assert "so unequal" in capsys.readouterr().out
    seen = Counter(numbers(train(build, 12 * 20 - 15, early, micro_batch_size=3).batches))
    assert seen == dict.fromkeys(range(240), 12)


@pytest.mark.parametrize("kind", ["bare", "jsonl", "tar"])
def test_a_stream_shorter_than_a_batch_starts_again(kind, tmp_path):
    data.write_shards(tmp_path, [5])
    run = train(builder(kind, tmp_path), 2, train(builder(kind, tmp_path), 1))
    assert numbers(run.batches) == [number % 5 for number in range(36)]
    assert run.epoch == 36 / 5


@pytest.mark.parametrize("kind", ["bare", "filter", "tar"])
def test_the_epoch_is_absent_until_the_length_is_known(kind, shards):
    length = len(expected_numbers(kind, 480))
    early = train(builder(kind, shards), 20)
    assert early.epoch is None
    assert train(builder(kind, shards), 30, early, ranks=2).epoch == 600 / length


def test_a_length_gives_the_epoch_until_it_is_found_wrong(shards):
    class Sized(data.Plain):
        def __len__(self):
            return 500

    def build():
        return Sized(data.files(shards, "jsonl"))

    assert train(build, 10).epoch == 120 / 500
    assert train(build, 50).epoch == 600 / 480


def test_set_epoch_comes_before_each_pass():
    class Epochs:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return ({"number": 100 * self.epoch + index} for index in range(10))

    assert numbers(train(Epochs, 1, train(Epochs, 1)).batches) == [*range(10), *range(100, 110), *range(200, 204)]


def test_a_stream_that_is_its_own_iterator():
    class Own(torch.utils.data.IterableDataset):
        def __iter__(self):
            self.left = iter(range(20))
            return self

        def __next__(self):
            return {"number": next(self.left)}

    assert numbers(train(Own, 2).batches) == [*range(20), *range(4)]


def test_endless_shards_are_all_read(tmp_path):
    class EndlessShards(data.Endless, data.Sharded):
        num_shards = 5

    data.write_shards(tmp_path, [6] * 5)
    run = train(lambda: EndlessShards(data.files(tmp_path, "jsonl")), 4, micro_batch_size=3)
    assert set(numbers(run.batches)) == set(range(30))


def test_skip_take_and_repeat_keep_their_meaning(tmp_path):
    data.write_shards(tmp_path, [6] * 5)
    whole = data.KINDS["jsonl"](tmp_path)
    assert numbers(train(lambda: whole.skip(6), 2).batches) == list(range(6, 30))
    assert numbers(validate(lambda: whole.take(8), ranks=2).values()) == list(range(8))
    assert set(numbers(train(lambda: whole.repeat(None), 3).batches)) == set(range(30))


def test_a_slice_of_a_webdataset_keeps_its_meaning(shards):
    assert numbers(validate(lambda: data.KINDS["tar"](shards).slice(8), ranks=2).values()) == list(range(8))


def test_validation_stops_where_the_whole_interleaved_stream_does(tmp_path):
    data.write_shards(tmp_path, [10, 2, 2, 10])
    dataset = data.interleaved(tmp_path)
    expected = sorted(item["number"] for item in dataset)
    assert len(expected) > 20  # shard by shard, it would stop after two examples of each
    assert sorted(numbers(validate(lambda: dataset, ranks=2).values())) == expected


@pytest.mark.parametrize("splitter", ["single_node_only", "split_by_node"])
def test_webdataset_does_not_split_by_rank_a_second_time(splitter, shards, monkeypatch):
    import webdataset

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = data.web(shards, nodesplitter=getattr(webdataset, splitter)).map(data.from_tar)
    assert sorted(numbers(train(lambda: dataset, 40).batches)) == list(range(480))


def test_row_groups_can_be_the_shards(tmp_path):
    data.write_shards(tmp_path, [84])
    run = train(lambda: data.KINDS["parquet"](tmp_path).reshard(), 12, batch_size=7, micro_batch_size=7)
    assert run.state["shards"] == 12
    assert sorted(numbers(run.batches)) == list(range(84))


def test_validating_again_and_again_leaves_nothing_open(shards):
    stream = ValidationStream(data.KINDS["sharded"](shards), loading(workers=2), "val")
    first = list(filter(None, stream.read()))
    children, open_files = psutil.Process().children(), psutil.Process().num_fds()
    for _ in range(5):
        assert list(filter(None, stream.read())) == first
        next(stream.read())  # given up
    assert psutil.Process().children() == children
    assert psutil.Process().num_fds() < open_files + 10


# Changes at a resume


@pytest.mark.parametrize("kind", ["plain", "stateful", "tar"])
def test_a_changed_batch_size_neither_repeats_nor_skips(kind, shards):
    build = builder(kind, shards)
    run = train(build, 10)
    run = train(build, 24, run, ranks=3, workers=1, batch_size=15, micro_batch_size=5)
    assert sorted(numbers(run.batches)) == list(range(480))


@pytest.mark.parametrize("kind", ["plain", "jsonl", "tar"])
@pytest.mark.parametrize("sizes", [[100, 100], [3, 3]])
def test_changed_files_are_noticed(kind, sizes, tmp_path, capsys):
    data.write_shards(tmp_path, [100, 100])
    saved = train(builder(kind, tmp_path), 12)
    data.write_shards(tmp_path, sizes, first=1000)
    resumed = train(builder(kind, tmp_path), 30, saved)
    assert capsys.readouterr().out.count("does not give what it gave before") == 1
    assert set(numbers(resumed.batches[24:])) == set(range(1000, 1000 + sum(sizes)))
    assert resumed.epoch is None
    assert train(builder(kind, tmp_path), 1, resumed).epoch is None


def test_another_number_of_shards_starts_the_stream_again(tmp_path, capsys):
    data.write_shards(tmp_path, [12] * 4)
    saved = train(builder("tar", tmp_path), 1)
    data.write_shards(tmp_path, [12] * 6)
    resumed = train(builder("tar", tmp_path), 6, saved)
    assert "had 4 shards and now has 6" in capsys.readouterr().out
    assert sorted(numbers(resumed.batches[2:])) == list(range(72))


def test_a_moved_folder_is_no_change(tmp_path, capsys):
    def build(name):
        return data.web(tmp_path / name).map(lambda sample: sample | data.from_tar(sample))

    data.write_shards(tmp_path / "old", [20, 20])
    saved = train(lambda: build("old"), 1)
    (tmp_path / "old").rename(tmp_path / "new")
    train(lambda: build("new"), 1, saved)
    assert "warning" not in capsys.readouterr().out


# Streams that cannot be served


@pytest.mark.parametrize("kind", ["bare", "sharded", "generator", "tar"])
def test_an_empty_stream_is_refused(kind, tmp_path):
    data.write_shards(tmp_path, [0, 0])
    with pytest.raises(SystemExit, match="error: the training stream is empty"):
        train(builder(kind, tmp_path), 1)


def test_a_generator_is_read_once(tmp_path):
    data.write_shards(tmp_path, [40])
    assert numbers(train(builder("generator", tmp_path), 3, workers=2).batches) == list(range(36))
    with pytest.raises(SystemExit, match=r"ended after 40 examples.*__iter__"):
        train(builder("generator", tmp_path), 4)
    with pytest.raises(SystemExit, match="val stream is a generator"):
        validate(builder("generator", tmp_path))


class Wrapped:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items


def test_a_generator_inside_an_object_is_noticed(capsys):
    with pytest.raises(SystemExit, match="empty when it is read a second time"):
        train(lambda: Wrapped({"number": number} for number in range(20)), 1)
    with pytest.raises(SystemExit, match="gives no more examples"):
        train(lambda: Wrapped({"number": number} for number in range(200)), 20)
    assert "differs each time" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["resampled", "shuffle"])
def test_a_stream_without_a_seed_gets_a_warning(kind, tmp_path, capsys):
    data.write_shards(tmp_path, [2] * 10)

    def build():
        if kind == "resampled":
            return data.web(tmp_path, resampled=True).map(data.from_tar)
        return data.KINDS["jsonl"](tmp_path).shuffle()

    train(build, 1, train(build, 1))
    said = capsys.readouterr().out
    assert said.count("warning") == said.count("differs each time") == 1


def test_a_stream_that_splits_itself_by_rank_is_refused(shards, monkeypatch):
    from datasets.distributed import split_dataset_by_node

    sent = []
    monkeypatch.setattr(probe, "from_every_rank", lambda value: sent.append(value) or sent)
    TrainingStream(split_dataset_by_node(data.KINDS["jsonl"](shards), 0, 2), loading())
    with pytest.raises(SystemExit, match="do not split it by rank"):
        TrainingStream(split_dataset_by_node(data.KINDS["jsonl"](shards), 1, 2), loading())


def damage(path):
    if path.suffix == ".jsonl":
        path.write_text(path.read_text() + json.dumps({"number": 1})[:-3] + "\n")
    else:
        path.write_bytes(path.read_bytes()[: 1024 * 20 + 513 if path.suffix == ".tar" else 100])


@pytest.mark.parametrize(("kind", "suffix"), [("map", "jsonl"), ("shuffle", "parquet"), ("tar", "tar")])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_shard_is_named(kind, suffix, workers, tmp_path):
    data.write_shards(tmp_path, [40] * 4)
    damage(tmp_path / f"002.{suffix}")
    for read in (lambda build: train(build, 20, workers=workers), lambda build: validate(build, workers=workers)):
        with pytest.raises(
            SystemExit, match=rf"^error: cannot read \S+/002\.{suffix} past example \d+ \(\w+: "
        ) as error:
            read(builder(kind, tmp_path))
        assert "\n" not in str(error.value)


def test_a_damaged_first_shard_is_named_at_the_start(tmp_path):
    data.write_shards(tmp_path, [30] * 2)
    damage(tmp_path / "000.tar")
    with pytest.raises(SystemExit, match=r"^error: cannot read \S+/000\.tar"):
        TrainingStream(data.KINDS["tar"](tmp_path), loading())


def test_a_streams_own_refusal_comes_out_of_a_worker():
    class Refusing:
        def __iter__(self):
            yield from ({"number": number} for number in range(50))
            raise SystemExit("error: line 51 is bad")

    with pytest.raises(SystemExit, match=r"^error: line 51 is bad$"):
        train(Refusing, 5, workers=1)


# Through train.py

SHORT = "--steps 12 --eval-every 6 --save-every 4 --micro-batch-size 6"


def prepared(fork, sizes=(48, 48, 48, 48)):
    shutil.copy(TESTS / "streams/data.py", fork.folder)
    data.write_shards(fork.folder / "train", sizes)
    data.write_shards(fork.folder / "val", [19, 1, 2, 15], first=1000)
    return fork


def test_a_run_trains_and_validates_on_streams(fork):
    output = prepared(fork).train(f"{SHORT} --kind stateful --val-kind bare,sharded,list --workers 2")
    records = {record["step"]: record for record in fork.records()}
    assert "epoch" not in records[6] and records[12]["epoch"] == 12 * 24 / 192
    assert [records[12][f"val/{name}/items"] for name in ("bare", "sharded", "list")] == [37] * 3
    assert len(fork.checkpoint(12)["batches"]["stream"]["lanes"]) == 4
    assert "warning" not in output and "training stream" not in output


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "map", "shuffle"])
def test_a_killed_run_resumes_exactly_and_on_other_processes(kind, fork, tmp_path):
    flags = f"{SHORT} --kind {kind}"
    whole = prepared(Fork(tmp_path / "whole"))
    assert "warning" not in whole.train(flags)

    prepared(fork).train(f"{flags} --workers 2 --background-saves false", code=None, FAULT="kill:7:0")
    assert fork.saved_steps() == [4]
    elsewhere = prepared(Fork(tmp_path / "elsewhere"))
    shutil.copytree(fork.run_dir, elsewhere.run_dir)
    assert "warning" not in fork.train(f"{flags} --workers 0")
    assert_same_run(fork, whole, 12)

    assert "warning" not in elsewhere.train(f"{flags} --workers 1", processes=3)
    assert_same_state(elsewhere.checkpoint(12), whole.checkpoint(12), tolerance=1e-5)
    last, expected = elsewhere.records()[-1], whole.records()[-1]
    assert last["val/items"] == 37 and last["epoch"] == 1.5
    assert last["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-5)


@pytest.mark.slow
def test_a_killed_job_of_several_processes_resumes_bit_for_bit(fork, tmp_path):
    flags = f"{SHORT} --kind shuffled_tar --workers 1 --background-saves false"
    whole = prepared(Fork(tmp_path / "whole"), [96, 96])
    whole.train(flags, 3)
    prepared(fork, [96, 96]).train(flags, 3, code=None, FAULT="kill:7:1")
    fork.train(flags, 3)
    assert_same_run(fork, whole, 12)


@pytest.mark.slow
def test_a_long_way_to_the_place_is_not_taken_for_a_hang(fork):
    flags = "--kind bare --val-kind list --eval-every 0 --save-every 0 --timeout 5"
    prepared(fork, [1000]).train(f"{flags} --steps 25")
    output = fork.train(f"{flags} --steps 26 --workers 1", 2, SECONDS_FOR_AN_EXAMPLE="0.02")  # 600 take 12 s
    assert "up to its place: " in output
    assert fork.records()[-1]["train/highest"] == 26 * 24 - 1


@pytest.mark.slow
def test_a_damaged_shard_saves_and_the_mended_one_goes_on(fork, tmp_path):
    flags = f"{SHORT} --kind tar --workers 1"
    whole = prepared(Fork(tmp_path / "whole"))
    whole.train(flags, 2)
    damage(prepared(fork).folder / "train/002.tar")
    assert "error: cannot read train/002.tar past example 18" in fork.refusal(flags, 2)
    assert fork.saved_steps() == [3]  # of six examples from that shard
    prepared(fork).train(flags, 2)
    assert_same_state(fork.checkpoint(12), whole.checkpoint(12))


@pytest.mark.slow
def test_the_end_of_a_generator_saves(fork):
    output = prepared(fork, [80]).refusal(f"{SHORT} --kind generator --val-kind list --workers 1", 2)
    assert "error: the training stream has ended after 80 examples" in output
    assert fork.saved_steps() == [3]


@pytest.mark.slow
def test_an_endless_validation_stream_ends_the_run_with_a_message(fork):
    output = prepared(fork).refusal(f"{SHORT} --val-kind endless --workers 1 --timeout 3")
    assert "if it is endless" in output
    assert fork.saved_steps()[-1] == 6


@pytest.mark.slow
def test_processes_that_split_the_stream_themselves_are_refused(fork):
    split = 'return Bare(files("train", "jsonl")[int(os.environ["RANK"]) :: 2]), val'
    prepared(fork).edit("data.py", 'return KINDS[config.kind]("train"), val', split)
    assert "do not split it by rank" in fork.refusal(SHORT, 2)


@pytest.mark.slow
def test_a_fork_may_delete_the_streams(fork):
    shutil.rmtree(fork.folder / "plumbing/streams")
    fork.train("--steps 2")
    assert "needs plumbing's streams" in prepared(fork).refusal("--out-dir other")
