"""The stream classes by themselves. The ranks of a job are played one after another, in this process."""

import atexit
import io
import json
import os
import random
import shutil
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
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
from plumbing.job.workers import where_it_is_read

data = import_file(TESTS / "streams/data.py")
data.need = pytest.importorskip
RELEASED = TESTS / "streams/released"  # what release c259f36 stored in mid-stream, and what it went on to read
KINDS = [kind for kind in data.KINDS if kind not in ("endless", "list")]
WITH_EXACT_STATE = ["stateful", "jsonl", "parquet", "map", "batched_map", "filter", "interleave", "mixture"]
WITH_EXACT_STATE += ["indices"]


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


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ragged")
    data.write_shards(folder, [40, 3, 1, 38])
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
            if not stream.loading.workers:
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


class Numbered:
    """Shards of these sizes, without files."""

    def __init__(self, sizes, ranges=None):
        self.ranges = ranges or [range(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
        self.num_shards = len(self.ranges)

    def __len__(self):
        return sum(map(len, self.ranges))

    def shard(self, num_shards, index):
        return Numbered(None, self.ranges[index::num_shards])

    def __iter__(self):
        return ({"number": number} for numbers in self.ranges for number in numbers)


def expected_numbers(kind, total):
    return [number for number in range(total) if kind != "filter" or number % 3]


# The guarantees, for each kind of stream


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_has_each_example_once_whoever_reads_it_and_however_often_it_resumes(kind, shards, capsys):
    build, expected = builder(kind, shards), expected_numbers(kind, 480)
    settings = {"batch_size": 20, "micro_batch_size": 10}
    epoch = len(expected) // 20
    later = 0 if kind == "generator" else 7  # steps of the next epoch
    alone = train(build, epoch + later, **settings)
    assert sorted(numbers(alone.batches[: 2 * epoch])) == expected

    run = train(build, 1, **settings)
    run = train(build, 14, run, ranks=2, workers=2, **settings)
    run = train(build, epoch + later // 2 - run.steps, run, workers=2, **settings)
    run = train(build, alone.steps - run.steps, run, ranks=2, **settings)
    assert run.batches == alone.batches
    assert run.epoch == alone.epoch == (alone.steps / epoch if later else None)
    said = capsys.readouterr().out
    assert "warning" not in said
    assert ("again up to its place" in said) == (kind not in WITH_EXACT_STATE)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "generator"])
def test_validation_has_each_example_once_whoever_reads_it(kind, ragged):
    alone = validate(builder(kind, ragged))
    assert sorted(numbers(alone.values())) == expected_numbers(kind, 82)
    assert validate(builder(kind, ragged), ranks=3, workers=1) == alone
    assert validate(builder(kind, ragged), ranks=9) == alone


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
def test_a_resume_without_state_shows_that_it_moves(workers, tmp_path, monkeypatch, capsys):
    class Gated(Counting):
        def __iter__(self):
            for item in super().__iter__():
                while item["number"] == 100 and not (tmp_path / "open").exists():
                    time.sleep(0.01)
                yield item

    monkeypatch.setattr(training, "SECONDS_BETWEEN_LINES", 0)
    stream = TrainingStream(Gated([]), loading(workers=workers))
    stream.load_state_dict(train(lambda: Counting([]), 20).state)
    messages = filter(None, stream.read(40, 240, 1))
    assert next(messages) == CATCHING_UP
    (tmp_path / "open").touch()
    *signs, first, _ = messages
    assert set(signs) <= {CATCHING_UP}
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


def test_reading_again_after_a_wrong_state_is_not_taken_for_a_hang():
    stream = TrainingStream(StateThatLagsLater([]), loading())
    stream.load_state_dict(train(lambda: StateThatLagsLater([]), 20).state)
    *signs, _, _ = stream.read(40, 240, 1)
    assert len(signs) > 40 and set(signs) == {CATCHING_UP}


# Shards, lanes and epochs


@pytest.mark.parametrize(
    ("shards", "cuts", "lanes"),
    [
        *[(1, 8, 1), (3, 8, 3), (7, 1, 7), (10, 4, 10), (12, 4, 12)],  # few shards end together
        *[(34, 1, 17), (20, 8, 8), (20, 32, 16)],
        *[(1024, 1, 8), (1024, 8, 64), (1024, 128, 128)],
    ],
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


@pytest.mark.parametrize(
    ("sizes", "size", "micro", "ranks"), [([50] * 64, 32, 24, 2), ([80] * 60, 16, 7, 3), ([200] * 60, 25, 6, 2)]
)
def test_lanes_advance_evenly_where_the_last_micro_batch_is_short(sizes, size, micro, ranks, capsys):
    def build():
        return Numbered(sizes)

    settings = {"batch_size": size, "micro_batch_size": micro}
    run = train(build, sum(sizes) // size, **settings)
    assert len(set(numbers(run.batches))) >= 0.99 * sum(sizes)
    cuts = -(-size // micro)
    for start in range(0, len(run.batches), cuts):
        assert sorted(map(len, run.batches[start : start + cuts])) == [size % micro, *[micro] * (cuts - 1)]
    assert train(build, 25, train(build, 35, **settings), ranks, **settings).batches == run.batches[: 60 * cuts]
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize(("count", "cuts"), [(3, 2), (3, 8), (5, 4), (11, 1), (14, 4)])
def test_a_few_shards_of_one_length_are_covered_by_one_epoch(count, cuts, capsys):
    run = train(lambda: Numbered([120] * count), 24 * count // cuts, ranks=2, batch_size=5 * cuts, micro_batch_size=5)
    assert sorted(numbers(run.batches)) == list(range(120 * count))
    assert run.epoch == 1
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize("epochs", [1, 2])  # the first look at the epoch may come late
@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ([1000, 1000, 1000, 100], "its 4 shards differ in length, and are read in 4 lanes; write a multiple of 4"),
        (
            [1000, 1000, 900, 900],
            "its 4 shards differ in length, and are read in 4 lanes; write a multiple of 4",
        ),  # 2.6% is lost
        ([1000, 1000, 940, 940], ""),  # 1.5%
        ([100] * 17, "its 17 shards do not divide evenly among 4 lanes; write a multiple of 4"),
    ],
)
def test_an_epoch_that_loses_two_percent_says_why_and_is_not_called_whole(sizes, cause, epochs, capsys):
    run = train(lambda: Numbered(sizes), epochs * sum(sizes) // 20, batch_size=20, micro_batch_size=5)
    said = capsys.readouterr().out
    assert cause in said and ("warning: an epoch misses over 2%" in said) == bool(cause)
    covered = len(set(numbers(run.batches))) / sum(sizes)
    assert run.epoch == (2 if covered == 1 else covered)
    assert epochs == 2 or (covered <= 0.98) == bool(cause)


def test_shards_that_are_too_short_for_their_lanes_are_named(capsys):
    run = train(lambda: Numbered([15] * 8), 12, batch_size=10, micro_batch_size=10)
    assert run.epoch == len(set(numbers(run.batches))) / 120 < 0.98
    assert "its 8 shards are too short for whole micro-batches in 8 lanes" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["tar", "stateful"])
def test_the_examples_of_short_and_long_shards_come_equally_often(kind, tmp_path, capsys):
    data.write_shards(tmp_path, [230, 1, 0, 9])
    build = builder(kind, tmp_path)
    early = train(build, 15, micro_batch_size=3)
    assert "differ in length" in capsys.readouterr().out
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


def from_a_list(shards):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"number": list(range(120))})
    return rows.to_iterable_dataset(num_shards=shards)


SPLITS = {
    "skip": lambda whole: (whole.skip(24), whole.take(24)),
    "take": lambda whole: (whole.take(96), whole.skip(96)),
    "shuffled_again": lambda whole: (whole.skip(24).shuffle(seed=5, buffer_size=30), whole.take(24)),
    "indices": lambda whole: (
        whole.filter(lambda _, index: index >= 24, with_indices=True),
        whole.filter(lambda _, index: index < 24, with_indices=True),
    ),
}


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("split", SPLITS)
def test_a_held_out_part_of_a_shuffled_stream_stays_held_out(split, count):
    train_set, val_set = SPLITS[split](from_a_list(count).shuffle(seed=0, buffer_size=60))
    held_out = [item["number"] for item in val_set]
    assert numbers(validate(lambda: val_set).values()) == held_out
    seen = numbers(train(lambda: train_set, 14, train(lambda: train_set, 10), workers=1).batches)
    assert Counter(seen) == {number: 3 for number in range(120) if number not in held_out}
    assert (seen[:96] != seen[96:192]) == (split == "shuffled_again")


def test_a_held_out_slice_of_a_shuffled_webdataset_stays_held_out(ragged):
    def part(*bounds):
        return data.web(ragged).shuffle(50, seed=3).slice(*bounds).map(data.from_tar)

    held_out = [item["number"] for item in part(22)]
    assert numbers(validate(lambda: part(22)).values()) == held_out
    seen = numbers(train(lambda: part(22, None), 15).batches)
    assert Counter(seen) == {number: 3 for number in range(82) if number not in held_out}


def test_indices_count_through_the_whole_stream(shards):
    batches = train(builder("indices", shards), 50, ranks=2).batches
    batches += validate(builder("indices", shards), ranks=2).values()
    assert all(number == index for batch in batches for number, index, _ in batch)


DRAWN = {
    "resampled": lambda folder: data.web(folder, resampled=True).shuffle(5).map(data.from_tar),
    "with_epoch": lambda folder: DRAWN["resampled"](folder).with_epoch(50),
    "mixture": lambda folder: data.web_mixture(folder, [0.75, 0.25]),
    "endless_mixture": lambda folder: data.web_mixture(folder, [0.75, 0.25], resampled=True),
    "mixture_in_a_pipeline": lambda folder: data.need("webdataset").DataPipeline(DRAWN["endless_mixture"](folder)),
}


@pytest.mark.parametrize("kind", DRAWN)
def test_a_webdataset_that_draws_at_random_is_split_and_exact(kind, tmp_path, monkeypatch, capsys):
    def note(sample):
        with open(tmp_path / "read", "a") as file:
            file.write(".")
        return {"number": int(sample["cls"])}

    def build():
        return DRAWN[kind](tmp_path)

    data.write_shards(tmp_path, [30, 30, 30, 20] * 2)
    monkeypatch.setattr(data, "from_tar", note)
    run = train(build, 100, ranks=2, workers=2)
    assert len((tmp_path / "read").read_text()) < 1.5 * 1200
    assert train(build, 30, train(build, 30)).batches == run.batches[:120]
    assert "warning" not in capsys.readouterr().out
    if "mixture" in kind:
        from_first = [number % 110 in [*range(30), *range(60, 90)] for number in numbers(run.batches)]
        assert sum(from_first) / 1200 == pytest.approx(0.75, abs=0.05)
    else:
        assert set(numbers(run.batches)) == set(range(220))


def test_with_epoch_does_not_cut_a_resampled_shard_short(shards):
    assert sorted(numbers(train(lambda: DRAWN["with_epoch"](shards), 40).batches)) == list(range(480))


def test_the_sources_of_a_mixture_draw_apart(shards):
    source = DRAWN["resampled"](shards)
    seen = numbers(train(lambda: data.need("webdataset").RoundRobin([source, source]), 4).batches)
    assert seen[::2] != seen[1::2]


def test_a_resampled_validation_stream_has_its_length_and_repeats(shards, capsys):
    alone = validate(lambda: DRAWN["with_epoch"](shards))
    assert len(numbers(alone.values())) == 50
    assert validate(lambda: DRAWN["with_epoch"](shards), ranks=2) == alone
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize("group", [500, 16000])
def test_an_open_parquet_file_is_not_held_in_memory(group, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"number": range(16000), "filling": [os.urandom(2048) for _ in range(16000)]}  # 31 MiB
    parquet.write_table(arrow.table(columns), tmp_path / "0.parquet", row_group_size=group)
    dataset, held, before = data.KINDS["parquet"](tmp_path), [], arrow.total_allocated_bytes()
    for loaded in TrainingStream(dataset, loading(200, 200)).read(0, 0, 80):
        assert numbers([loaded.batch]) == list(range(200 * len(held), 200 * len(held) + 200))
        held.append(arrow.total_allocated_bytes() - before)
    assert max(held) < 16 * 2**20


@pytest.mark.parametrize("options", [{"columns": ["number"]}, {"filters": [("number", ">", 8)]}, {"batch_size": 2}])
def test_the_options_of_a_parquet_stream_hold(options, ragged, tmp_path):
    data.KINDS["parquet"](ragged)  # it switches the library's requests off
    options |= {"data_files": list(data.files(ragged, "parquet")), "split": "train", "cache_dir": str(tmp_path)}
    dataset = data.need("datasets").load_dataset("parquet", streaming=True, **options)
    assert numbers(validate(lambda: dataset).values()) == list(range(9 if "filters" in options else 0, 82))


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
    webdataset = pytest.importorskip("webdataset")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = data.web(shards, nodesplitter=getattr(webdataset, splitter)).map(data.from_tar)
    assert sorted(numbers(train(lambda: dataset, 40).batches)) == list(range(480))


def test_row_groups_can_be_the_shards(tmp_path):
    data.write_shards(tmp_path, [84])
    run = train(lambda: data.KINDS["parquet"](tmp_path).reshard(), 12, batch_size=7, micro_batch_size=7)
    assert run.state["shards"] == 12
    assert sorted(numbers(run.batches)) == list(range(84))


# Who reads, and what is left behind


class OnFirstUse:
    """A forked process would lack the pool's thread."""

    def __init__(self, path):
        self.path = path

    @cached_property
    def tools(self):
        with open(self.path.with_suffix(".pids"), "a") as file:
            print(os.getpid(), file=file)
        return ThreadPoolExecutor(1)

    def __len__(self):
        return self.tools.submit(int, 60).result()

    def state_dict(self):
        return {"length": len(self)}

    def load_state_dict(self, state):
        pass

    def __iter__(self):
        return iter(self.shard(1, 0))

    def shard(self, num_shards, index):
        return [{"number": number} for number in range(len(self))[index::num_shards] if index < 2]


def test_with_workers_this_process_never_reads(tmp_path):
    dataset = OnFirstUse(tmp_path / "readers")
    run = train(lambda: dataset, 2, train(lambda: dataset, 3, workers=2), workers=2)
    assert sorted(numbers(run.batches)) == list(range(60)) and run.epoch == 1
    assert sorted(numbers(validate(lambda: dataset, workers=2).values())) == list(range(60))
    assert str(os.getpid()) not in (tmp_path / "readers.pids").read_text().split()


def test_a_worker_takes_nothing_from_a_generator(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(200)))
    with open(tmp_path / "lines", "rb", buffering=0) as file:
        stream = TrainingStream(({"number": int(line)} for line in file), loading(100, 100, workers=1))
        first = where_it_is_read("it", 1, lambda: stream.first(150))
        assert [item["number"] for item in first] == list(range(len(first))) and len(first) >= 100
        with pytest.raises(SystemExit, match="ended after 200 examples"):
            list(stream.read(0, 0, 3))


@pytest.mark.parametrize("name", ["training", "val"])
@pytest.mark.parametrize("fatal", [0, 50])  # in the first look, and later
def test_a_dead_worker_is_blamed_on_its_own_stream(name, fatal):
    class Dying:
        def __iter__(self):
            return ({"number": os._exit(3) if number == fatal else number} for number in range(99))

    with pytest.raises(SystemExit, match=f"for the {name} stream exited with code 3"):
        train(Dying, 9, workers=1) if name == "training" else validate(Dying, workers=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_again_and_again_leaves_nothing_open(workers, shards):
    class Holding(data.Sharded):
        def __iter__(self):
            with open(self.paths[0]):
                yield from super().__iter__()

    def left():
        return psutil.Process().children(), psutil.Process().num_fds(), atexit._ncallbacks()

    dataset = Holding(data.files(shards, "jsonl")[:2])
    dataset.num_shards = 2
    stream = ValidationStream(dataset, loading(workers=workers), "val")
    first = list(filter(None, stream.read()))
    before = left()
    feeds = []
    for _ in range(4):
        assert list(filter(None, stream.read())) == first
        feeds += [stream.read(), TrainingStream(dataset, loading(workers=workers)).read(0, 0, 99)]
        for feed in feeds[-2:]:
            next(filter(None, feed))
            feed.close()
    children, files, callbacks = left()
    assert children == before[0] and files <= before[1] + 2 * workers and callbacks == before[2]


def test_an_interrupted_read_leaves_the_places_valid():
    class Interrupted(CountingWithState):
        def __iter__(self):
            for item in super().__iter__():
                if item["number"] == 140:
                    raise KeyboardInterrupt
                yield item

    stream, batches = TrainingStream(Interrupted([]), loading()), []
    feed = stream.read(0, 0, 99)
    for loaded in islice(feed, 22):
        stream.trained_on(loaded)
        batches.append(loaded.batch)
    with pytest.raises(KeyboardInterrupt):
        list(feed)
    feed.close()
    assert stream.epoch(132) is None
    resumed = train(lambda: CountingWithState([]), 4, Run(batches, 11, through_a_file(stream.state_dict())))
    assert numbers(resumed.batches) == list(range(180))


# Changes at a resume


@pytest.mark.parametrize("kind", ["plain", "parquet", "shuffle", "mixture", "indices", "shuffled_tar", "mixed_tar"])
def test_a_released_state_goes_on_as_the_release_would(kind, shards, capsys):
    stored = json.loads((RELEASED / "states.json").read_text())[kind]
    settings = {"batch_size": 14, "micro_batch_size": 9}
    run = train(builder(kind, shards), 20, Run([[]] * 44, 22, stored["state"]), **settings)
    run = train(builder(kind, shards), 18, run, ranks=2, **settings)
    assert zlib.crc32(json.dumps(run.batches[44:]).encode()) == stored["checksum"]
    said = capsys.readouterr().out
    assert "does not give" not in said
    assert ("counts from 0 in each shard" in said) == (kind == "indices")
    assert ("may fall behind" in said) == (kind not in ("plain", "mixed_tar"))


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


def test_a_stream_without_a_seed_gets_a_warning(tmp_path, capsys):
    def build():
        return data.KINDS["jsonl"](tmp_path).shuffle()

    data.write_shards(tmp_path, [2] * 10)
    settings = {"batch_size": 2, "micro_batch_size": 2}
    train(build, 1, train(build, 1, **settings), **settings)
    said = capsys.readouterr().out
    assert said.count("warning") == said.count("differs each time") == 1


def test_a_stream_that_splits_itself_by_rank_is_refused(shards, monkeypatch):
    split_dataset_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node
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
    pytest.importorskip("webdataset" if kind == "tar" else "datasets")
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


def test_a_released_run_resumes_exactly(fork):
    for name in ("data.py", "model.py"):
        shutil.copy(TESTS / "streams" / name, fork.folder)
    data.write_shards(fork.folder / "train", [100] * 8)
    data.write_shards(fork.folder / "val", [5], first=1000)
    shutil.copytree(RELEASED / "run", fork.run_dir)
    flags = "--out-dir run --device cpu --kind stateful --val-kind list --steps 80 --batch-size 12 --micro-batch-size 5"
    fork.train(
        "--lr 0.05 --warmup-steps 3 --log-every 40 --eval-every 0 --save-every 40 --amp off --workers 2", base=flags
    )
    assert (fork.folder / "seen.txt").read_text().endswith((RELEASED / "seen.txt").read_text())
    assert fork.records()[-1]["train/loss"] == pytest.approx(0.00188306, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "map", "shuffle"])
def test_a_killed_run_resumes_exactly_and_on_other_processes(kind, fork, tmp_path):
    if kind != "plain":
        pytest.importorskip("datasets")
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
    pytest.importorskip("webdataset")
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
    pytest.importorskip("webdataset")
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
    shutil.rmtree(fork.folder / "plumbing/data/streams")
    fork.train("--steps 2")
    assert "needs plumbing's streams" in prepared(fork).refusal("--out-dir other")
