"""The tracker for TensorBoard."""

import json
import math
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from log_relay.files import atomic_write
from log_relay.ledger import continues_step
from log_relay.runs import flags_of
from log_utils import Record, Sink, exclude, hide_secrets, is_histogram, read_sample

HPARAMS_FILE = "events.out.tfevents.0.hparams"  # TensorBoard reads files in the order of their names


@contextmanager
def tensorboard_tracker(run_dir: Path, config: Record) -> Iterator[Sink]:
    """Writes TensorBoard's event files into the run's tensorboard/ folder, without torch."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def text(tag: str, content: str) -> Any:
        return text_pb(tag, textwrap.indent(content, "    ")).value[0]  # indented: not Markdown

    def media(path: Path) -> Any:
        if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".gif"):
            image = Summary.Image(encoded_image_string=path.read_bytes())
            return Summary.Value(tag="sample", image=image)
        is_text = path.suffix.lower() in (".txt", ".md")
        return text("sample", path.read_text("utf-8", "replace") if is_text else path.name)

    def drawn(tag: str, edges: list[float], counts: list[int]) -> Any:
        bars = HistogramProto(min=edges[0], max=edges[-1], num=sum(counts), bucket_limit=edges[1:], bucket=counts)
        return Summary.Value(tag=tag, histo=bars)

    _write_hparams(run_dir / "tensorboard", config)
    writer = EventFileWriter(str(run_dir / "tensorboard"), max_queue_size=1000, flush_secs=2)
    last_step = math.inf

    def send(record: Record) -> None:
        nonlocal last_step
        step = record["step"]
        wall_time = record.get("time") or time.time()
        values = []
        is_redone = step < last_step or (step == last_step and continues_step.get() is False)
        if is_redone:  # or the first; START erases what was written from its step on
            stale_from = step + 1 if continues_step.get() else step
            start = SessionLog(status=SessionLog.START)
            writer.add_event(Event(step=stale_from, wall_time=wall_time, session_log=start))
            values.append(text("config", json.dumps(hide_secrets(config), indent=2, ensure_ascii=False)))
        last_step = step
        for key, value in exclude("step", "time")(record).items():
            if hasattr(value, "__float__") and not getattr(value, "ndim", 0):  # a loop may use this as its own sink
                values.append(Summary.Value(tag=key, simple_value=float(value)))
            elif isinstance(value, str):
                values.append(read_sample(run_dir, value, media) if key == "sample" else text(key, value))
            elif is_histogram(value) and value["counts"]:
                values.append(drawn(key, value["edges"], value["counts"]))
        writer.add_event(Event(step=step, wall_time=wall_time, summary=Summary(value=filter(None, values))))

    try:
        yield send
    finally:
        writer.close()


def _write_hparams(folder: Path, config: Record) -> None:
    """TensorBoard keeps the first hparams that it reads, so they have a file of their own, which a resume replaces."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    outside_sections = {name: value for name, value in hide_secrets(config).items() if not isinstance(value, dict)}
    hparams = {
        name: value if isinstance(value, (int, float, str)) else json.dumps(value, ensure_ascii=False)
        for name, value in (outside_sections | flags_of(config)).items()
        if value is not None  # as text among numbers, it would keep the column from being sorted
    }
    summary = hparams_pb(hparams, trial_id="")  # with an empty id, the row is named for the folder
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / HPARAMS_FILE) as file:
        for event in (Event(file_version="brain.Event:2"), Event(summary=summary)):
            event.wall_time = time.time()
            RecordWriter(file).write(event.SerializeToString())
