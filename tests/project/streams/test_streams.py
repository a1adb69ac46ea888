"""Stream by itself, on every kind of stream. The ranks of a job are played one after another, in this process."""

import io
import json
import os
import random
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from harness import TESTS, import_file
from plumbing.data.streams import Stream
from plumbing.data.streams import stream as stream_module

data = import_file(TESTS / "streams/data.py")
data.need = pytest.importorskip
RELEASED = TESTS / "streams/released"
KINDS = [kind for kind in data.KINDS if kind not in ("endless", "list")]


@pytest.fixture(autouse=True)
def set_up(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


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


def open_stream(dataset, split="train", collate=collate, on_progress=lambda: None, whole_epochs=False, **settings):
    defaults = {"seed": 0, "batch_size": 12, "micro_batch_size": 6, "workers": 0, "device": "cpu"}
    return Stream(
        SimpleNamespace(epochs=int(whole_epochs), **defaults | settings), dataset, split, collate, on_progress
    )


def play_ranks(ranks):
    """Goes through the ranks. In a collective each hears the ranks before it, so the last one hears all."""
    sent = {}

    def all_gather_object(values, value):
        heard = sent.setdefault(next(calls), [])
        heard.append(value)
        values[: len(heard)] = heard

    with pytest.MonkeyPatch.context() as patch:
        for rank in range(ranks):
            calls = count()
            group = SimpleNamespace(is_initialized=lambda: True, all_gather_object=all_gather_object)
            group.get_rank, group.get_world_size = lambda rank=rank: rank, lambda: ranks
            patch.setattr(stream_module, "dist", group)
            yield rank


def numbers(batches):
    return [number for batch in batches for number, _, _ in batch]


@dataclass
class Run:
    batches: list = field(default_factory=list)  # in the order of their numbers
    state: dict | None = None
    epoch: float | None = None


def train(build, steps, after=None, ranks=1, **settings):
    """Goes on from a checkpoint, if given one. `steps` is their number, or the batch size of each."""
    after = after or Run()
    sizes = [settings.get("batch_size", 12)] * steps if isinstance(steps, int) else steps
    taken = []
    with closing(play_ranks(ranks)) as job:
        for rank in job:
            random.seed()  # what was drawn before must not matter
            with closing(open_stream(build(), **settings)) as stream:
                if not settings.get("workers"):
                    stream.first(3 + 20 * rank)
                if after.state:
                    stream.load_state_dict(after.state)
                for size in sizes:
                    stream.read_ahead(0, size)
                    taken += stream.take(0, size)
                state, epoch = through_a_file(stream.state_dict()), stream.epoch()
    assert len({micro.number for micro in taken}) == len(taken)
    assert all(micro.size == len(micro.batch) for micro in taken)
    return Run(after.batches + [micro.batch for micro in sorted(taken, key=lambda micro: micro.number)], state, epoch)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def validate(build, ranks=1, **settings):
    with closing(play_ranks(ranks)) as job:
        loaded = [micro for _ in job for micro in open_stream(build(), "val", **settings).read_once()]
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

    run = train(build, 14, ranks=2, workers=2, **settings)
    run = train(build, epoch + later - 14, run, **settings)
    assert run.batches == alone.batches
    assert run.epoch == alone.epoch == ((epoch + later) / epoch if later else None)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "generator"])
def test_validation_has_each_example_once_whoever_reads_it(kind, ragged):
    alone = validate(builder(kind, ragged))
    assert sorted(numbers(alone.values())) == expected_numbers(kind, 82)
    assert validate(builder(kind, ragged), ranks=2, workers=2) == alone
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
    with closing(open_stream(data.KINDS["stateful"](shards), workers=2)) as stream:
        stream.take(1, 12)
        before = stream.state_dict()
        stream.read_ahead(1, 12)
        assert stream.state_dict() == before and before["examples"] == 12


@pytest.mark.parametrize(("kind", "workers"), [("plain", 0), ("stateful", 2), ("tar", 0)])
def test_a_batch_that_grows_neither_repeats_nor_skips(kind, workers, shards):
    build, sizes = builder(kind, shards), [10] * 4 + [5] * 4 + [15] * 12 + [20] * 12
    settings = {"batch_size": 10, "micro_batch_size": 5}
    run = train(build, sizes, ranks=3, workers=workers, **settings)
    assert sorted(numbers(run.batches)) == list(range(480))
    assert train(build, sizes[8:], train(build, sizes[:8], **settings), **settings).batches == run.batches


def test_a_look_gives_the_first_examples_and_a_fingerprint_holds_at_any_micro_batch_size(shards):
    build = builder("plain", shards)
    assert numbers(map(open_stream(build(), workers=1).first, [2, 3])) == [0, 1, 0, 1, 2]
    assert open_stream(data.Bare([]), "val").first(2) is None
    once, again = open_stream(build(), "val").probe(2)
    assert numbers(once) == list(range(32)) and len(once) == 32
    assert [once] == [again] == open_stream(build(), "val", micro_batch_size=4).probe(1)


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


def test_a_resume_with_state_does_not_read_the_past():
    made, steps = [], 200
    saved = train(lambda: CountingWithState(made), steps)
    made.clear()
    resumed = train(lambda: CountingWithState(made), 1, saved)
    assert numbers(resumed.batches) == list(range(12 * (steps + 1)))
    assert len(made) < 300  # the checks at the start, a few dozen before the place, and the step


def test_a_resume_of_a_hugging_face_stream_does_not_map_the_past(tmp_path):
    data.write_shards(tmp_path, [3000])
    mapped = []

    def build():
        return data.KINDS["jsonl"](tmp_path).map(lambda item: mapped.append(item["number"]) or item)

    saved = train(build, 200)
    mapped.clear()
    assert numbers(train(build, 1, saved).batches) == list(range(2412))
    assert len(mapped) < 300


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_without_state_shows_that_it_moves(workers):
    signs = []
    saved = train(lambda: Counting([]), 20)
    resumed = train(lambda: Counting([]), 1, saved, workers=workers, on_progress=lambda: signs.append(1))
    assert signs and numbers(resumed.batches) == list(range(252))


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


class StateThatCannotBePickled(CountingWithState):
    def state_dict(self):
        return super().state_dict() | {"transform": lambda item: item}


@pytest.mark.parametrize(
    "kind", [StateOfObjects, StateOfObjectsLater, StateThatLagsLater, StateThatIsKept, StateThatCannotBePickled]
)
def test_a_state_that_cannot_be_trusted_still_resumes_exactly(kind, capsys):
    resumed = train(lambda: kind([]), 5, train(lambda: kind([]), 20))
    assert numbers(resumed.batches) == list(range(300))
    assert not capsys.readouterr().out


def test_a_state_that_leaves_out_a_buffer_loses_nothing_even_with_unseeded_augmentation():
    class Buffered(CountingWithState):
        def __iter__(self):
            items = super().__iter__()
            while True:
                yield from [next(items) | {"noise": os.urandom(4)} for _ in range(25)]

    resumed = train(lambda: Buffered([]), 5, train(lambda: Buffered([]), 20))
    assert numbers(resumed.batches) == list(range(300))


# Shards, lanes and epochs


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 2)])
@pytest.mark.parametrize("kind", ["own", "tar"])
def test_with_epochs_each_example_comes_once_an_epoch_from_unequal_shards(kind, ranks, workers, tmp_path):
    sizes = [10, 70, 0, 73, 1, 46]
    data.write_shards(tmp_path, sizes)
    build = (lambda: Numbered(sizes)) if kind == "own" else builder(kind, tmp_path)
    settings = {"batch_size": 16, "micro_batch_size": 6, "whole_epochs": True}
    run = train(build, 18, train(build, 7, **settings), ranks, workers=workers, **settings)
    seen = numbers(run.batches)
    assert sorted(seen[:200]) == sorted(seen[200:]) == list(range(200))
    assert run.epoch == 2


def test_epochs_are_refused_for_a_run_that_began_in_lanes():
    saved = train(lambda: Numbered([10, 70]), 1)
    with pytest.raises(SystemExit, match=r"began without --epochs.*go on with --steps"):
        train(lambda: Numbered([10, 70]), 1, saved, whole_epochs=True)


def test_fewer_shards_than_readers():
    run = train(lambda: Numbered([60, 60]), 10, ranks=5, workers=2, micro_batch_size=3)
    assert sorted(numbers(run.batches)) == list(range(120))


def test_many_shards_are_all_read_before_one_comes_again(tmp_path):
    data.write_shards(tmp_path, [12] * 48)
    seen = numbers(train(builder("tar", tmp_path), 96, micro_batch_size=12).batches)
    assert sorted(seen[:576]) == sorted(seen[576:]) == list(range(576))


@pytest.mark.parametrize(
    ("sizes", "size", "micro", "ranks"), [([50] * 64, 32, 24, 2), ([80] * 60, 16, 7, 3), ([200] * 60, 25, 6, 2)]
)
def test_lanes_advance_evenly_where_the_last_micro_batch_is_short(sizes, size, micro, ranks):
    def build():
        return Numbered(sizes)

    settings = {"batch_size": size, "micro_batch_size": micro}
    run = train(build, sum(sizes) // size, **settings)
    assert len(set(numbers(run.batches))) >= 0.99 * sum(sizes)
    cuts = -(-size // micro)
    for start in range(0, len(run.batches), cuts):
        assert sorted(map(len, run.batches[start : start + cuts])) == [size % micro, *[micro] * (cuts - 1)]
    assert train(build, 25, train(build, 35, **settings), ranks, **settings).batches == run.batches[: 60 * cuts]


@pytest.mark.parametrize(("count", "cuts"), [(3, 2), (3, 8), (5, 4), (11, 1), (14, 4)])
def test_a_few_shards_of_one_length_are_covered_by_one_epoch(count, cuts):
    run = train(lambda: Numbered([120] * count), 24 * count // cuts, ranks=2, batch_size=5 * cuts, micro_batch_size=5)
    assert sorted(numbers(run.batches)) == list(range(120 * count))
    assert run.epoch == 1


def test_unequal_shards_in_lanes_are_not_called_a_whole_epoch():
    run = train(lambda: Numbered([1000, 1000, 1000, 100]), 155, batch_size=20, micro_batch_size=5)
    assert run.epoch == len(set(numbers(run.batches))) / 3100 < 0.9


@pytest.mark.parametrize("kind", ["tar", "stateful"])
def test_the_examples_of_short_and_long_shards_come_equally_often(kind, tmp_path):
    data.write_shards(tmp_path, [230, 1, 0, 9])
    build = builder(kind, tmp_path)
    early = train(build, 15, micro_batch_size=3)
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
def test_a_webdataset_that_draws_at_random_is_split_and_exact(kind, tmp_path, monkeypatch):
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


def test_a_resampled_validation_stream_has_its_length_and_repeats(shards):
    alone = validate(lambda: DRAWN["with_epoch"](shards))
    assert len(numbers(alone.values())) == 50
    assert validate(lambda: DRAWN["with_epoch"](shards), ranks=2) == alone


@pytest.mark.parametrize("group", [500, 16000])
def test_an_open_parquet_file_is_not_held_in_memory(group, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"number": range(16000), "filling": [os.urandom(2048) for _ in range(16000)]}  # 31 MiB
    parquet.write_table(arrow.table(columns), tmp_path / "0.parquet", row_group_size=group)
    dataset, held, before = data.KINDS["parquet"](tmp_path), [], arrow.total_allocated_bytes()
    stream = open_stream(dataset, batch_size=200, micro_batch_size=200)
    for step in range(80):
        (loaded,) = stream.take(step, 200)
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
    assert run.state["stream"]["shards"] == 12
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


def test_a_look_takes_nothing_from_a_generator():
    stream = open_stream(({"number": number} for number in range(200)), workers=1)
    seen = []
    for step in range(10):
        assert numbers(map(stream.first, [8, 150]))[:16] == 2 * list(range(8))
        seen += numbers(micro.batch for micro in stream.take(step, 12))
    assert seen == list(range(120))
    with pytest.raises(SystemExit, match="cannot go back when the batch size changes"):
        stream.take(10, 18)


@pytest.mark.parametrize("name", ["training", "val"])
@pytest.mark.parametrize("fatal", [0, 50])  # in the first look, and later
def test_a_dead_worker_is_blamed_on_its_own_stream(name, fatal):
    class Dying:
        def __iter__(self):
            return ({"number": os._exit(3) if number == fatal else number} for number in range(99))

    with pytest.raises(SystemExit, match=f"worker of the {name} stream has ended with code 3"):
        train(Dying, 9, workers=1) if name == "training" else validate(Dying, workers=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_reading_again_and_again_leaves_nothing_open(workers, shards):
    class Holding(data.Sharded):
        def __iter__(self):
            with open(self.paths[0]):
                yield from super().__iter__()

    def left():
        return psutil.Process().children(), psutil.Process().num_fds()

    dataset = Holding(data.files(shards, "jsonl")[:2])
    dataset.num_shards = 2
    val, training = open_stream(dataset, "val", workers=workers), open_stream(dataset, workers=workers)
    first, before = list(val.read_once()), left()
    for step in range(3):
        assert list(val.read_once()) == first
        left_early = val.read_once()
        next(left_early)
        training.take(step, 6 + 6 * step)
    for stream in 2 * [val, training]:
        stream.close()
    children, files = left()
    assert children == before[0] and files <= before[1]


def test_an_interrupted_read_leaves_the_places_valid():
    class Interrupted(CountingWithState):
        def __iter__(self):
            for item in super().__iter__():
                if item["number"] == 140:
                    raise KeyboardInterrupt
                yield item

    stream = open_stream(Interrupted([]))
    batches = [micro.batch for step in range(11) for micro in stream.take(step, 12)]
    with pytest.raises(KeyboardInterrupt):
        stream.read_ahead(11, 12)
    assert stream.epoch() is None
    resumed = train(lambda: CountingWithState([]), 4, Run(batches, through_a_file(stream.state_dict())))
    assert numbers(resumed.batches) == list(range(180))


# Changes at a resume


STORED = {name: json.loads((RELEASED / f"{name}.json").read_text()) for name in ("states", "states_7640707")}


@pytest.mark.parametrize(("release", "kind"), [(release, kind) for release in STORED for kind in STORED[release]])
def test_a_released_state_goes_on_as_the_release_would(release, kind, shards, capsys):
    """Each is from step 22, with a checksum of the batches of 38 more steps. states.json is from c259f36."""
    stored = STORED[release][kind]
    settings = {"batch_size": 14, "micro_batch_size": 9, "whole_epochs": kind == "parquet"}
    saved = Run(state={"examples": 308, "micro_batches": 44, "stream": stored["state"]})
    run = train(builder(kind, shards), 18, train(builder(kind, shards), 20, saved, **settings), ranks=2, **settings)
    assert zlib.crc32(json.dumps(run.batches).encode()) == stored["checksum"]
    assert not capsys.readouterr().out


@pytest.mark.parametrize("kind", ["plain", "stateful", "tar"])
def test_a_changed_batch_size_neither_repeats_nor_skips(kind, shards):
    build = builder(kind, shards)
    run = train(build, 10)
    run = train(build, 24, run, ranks=3, workers=1, batch_size=15, micro_batch_size=5)
    assert sorted(numbers(run.batches)) == list(range(480))


@pytest.mark.parametrize(("kind", "sizes"), [("jsonl", [100, 100]), ("plain", [3, 3])])
def test_changed_files_are_noticed(kind, sizes, tmp_path, capsys):
    data.write_shards(tmp_path, [100, 100])
    saved = train(builder(kind, tmp_path), 12)
    data.write_shards(tmp_path, sizes, first=1000)
    resumed = train(builder(kind, tmp_path), 30, saved)
    assert "is not as it was" in capsys.readouterr().out
    assert set(numbers(resumed.batches[24:])) == set(range(1000, 1000 + sum(sizes)))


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
    assert not capsys.readouterr().out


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


def test_a_generator_inside_an_object_is_noticed():
    with pytest.raises(SystemExit, match="empty at a second reading"):
        train(lambda: Wrapped({"number": number} for number in range(20)), 1)
    with pytest.raises(SystemExit, match="gives no more examples"):
        train(lambda: Wrapped({"number": number} for number in range(200)), 20)


def test_an_order_without_a_seed_is_refused(shards):
    class Unseeded:
        def __iter__(self):
            return ({"number": number} for number in random.Random().sample(range(40), 40))

    with pytest.raises(SystemExit, match="another order at each reading"):
        train(Unseeded, 1)
    with pytest.raises(SystemExit, match=r"give its shuffle\(\) .* a seed"):
        train(lambda: data.KINDS["jsonl"](shards).shuffle(), 1)


def test_a_stream_with_set_step_is_refused():
    dataset = Numbered([20])
    dataset.set_step = print
    with pytest.raises(SystemExit, match="its set_step cannot be called"):
        open_stream(dataset)


class Augmented(Numbered):
    def __iter__(self):
        return (item | {"noise": os.urandom(4), "source": "web"} for item in super().__iter__())


@pytest.mark.parametrize("wrap", [lambda stream: stream, iter], ids=["object", "generator"])
def test_unseeded_augmentation_is_served_but_hides_no_split_by_rank(wrap):
    class Unsplit:
        def __init__(self, first=0):
            self.first = first

        def __iter__(self):
            return iter(Augmented(None, [range(self.first, self.first + 120)]))

    run = train(lambda: wrap(Unsplit()), 5, train(lambda: wrap(Unsplit()), 5, ranks=2), ranks=2)
    assert numbers(run.batches) == list(range(120))
    assert sorted(numbers(validate(Unsplit, ranks=2).values())) == list(range(120))
    firsts = iter([0, 120])
    with pytest.raises(SystemExit, match="do not split it by rank"):
        train(lambda: wrap(Unsplit(next(firsts))), 1, ranks=2)


@pytest.mark.parametrize("read", [lambda build: train(build, 1, ranks=2), lambda build: validate(build, ranks=2)])
def test_a_stream_that_splits_itself_by_rank_is_refused(read, shards):
    split_dataset_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node
    ranks = count()
    with pytest.raises(SystemExit, match="do not split it by rank"):
        read(lambda: split_dataset_by_node(data.KINDS["jsonl"](shards), next(ranks), 2))


@pytest.mark.parametrize(
    ("kind", "suffix", "workers"), [("map", "jsonl", 0), ("shuffle", "parquet", 0), ("tar", "tar", 1)]
)
def test_a_damaged_shard_is_named(kind, suffix, workers, tmp_path):
    data.write_shards(tmp_path, [40] * 4)
    pytest.importorskip("webdataset" if kind == "tar" else "datasets")
    data.damage(tmp_path / f"002.{suffix}")
    for read in (lambda build: train(build, 20, workers=workers), lambda build: validate(build, workers=workers)):
        with pytest.raises(
            SystemExit, match=rf"^error: cannot read \S+/002\.{suffix} past example \d+ \(\w+: "
        ) as error:
            read(builder(kind, tmp_path))
        assert "\n" not in str(error.value)


def test_a_damaged_first_shard_is_named_at_the_start(tmp_path):
    data.write_shards(tmp_path, [30] * 2)
    data.damage(tmp_path / "000.tar")
    with pytest.raises(SystemExit, match=r"^error: cannot read \S+/000\.tar"):
        open_stream(data.KINDS["tar"](tmp_path))


def test_a_streams_own_refusal_comes_out_of_a_worker():
    class Refusing:
        def __iter__(self):
            yield from ({"number": number} for number in range(50))
            raise SystemExit("error: line 51 is bad")

    with pytest.raises(SystemExit, match=r"^error: line 51 is bad$"):
        train(Refusing, 5, workers=1)


def test_an_error_in_a_worker_comes_with_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)ZeroDivisionError.*test_streams.py"):
        train(lambda: Numbered([20]), 1, workers=1, collate=lambda items: 1 / 0)
