"""Each way that a run can be broken, with real processes and real signals."""

import json
import os
import re
import signal

import pytest
import torch

from harness import (
    BARE,
    Fork,
    assert_same_run,
    assert_same_state,
    copy_run,
    pid_in,
    read_lines,
    start_nodes,
    wait_until_gone,
)


def test_kills_on_three_processes_with_workers_and_buffers(fork, unbroken):
    flags = "--extras --adam --workers 1"
    for fault in ("kill:9:1", "kill_in_save:20:0"):
        assert "SIGKILL" in fork.train(flags, 3, FAULT=fault, code=None)
    assert list(fork.run_dir.glob("checkpoints/*.partial"))
    with (fork.run_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 19, "tim')
    fork.train(flags, 3)
    assert_same_run(fork, unbroken("--extras --adam", 3))
    abandoned = (fork.run_dir / "metrics.abandoned.jsonl").read_text()
    assert re.findall(r'"step": (\d+)', abandoned) == ["6", "8", "16", "18", "19"]

    # The validation was of rank 0's buffers, which are the ones saved.
    output = fork.train("--eval-only", base=BARE)
    assert f"val/loss {fork.records()[-1]['val/loss']:.5g}" in output


def test_fp16_resumes_exactly(fork, unbroken):
    flags = "--amp fp16 --loss-gain 300 --adam"
    fork.train(flags, literal=True, FAULT="kill:4:0", code=-9)  # with a hash seed that the resume does not share
    mapped = fork.train(flags, FAULT="list_mapped_files:21:0")
    assert "libtorch" in mapped and ".pt (deleted)" not in mapped  # on NFS, touching such a file is fatal
    assert_same_run(fork, unbroken(flags))


def test_no_noise_repeats_after_a_change_of_the_micro_batch_size(fork):
    fork.train("--steps 4 --micro-batch-size 4", TRACE="trace")
    fork.train("--steps 8 --micro-batch-size 12", TRACE="trace")
    draws = [line["draws"][1] for line in read_lines(fork.folder / "trace")]  # Python's, which no dropout moves on
    assert len(set(draws)) == len(draws) == 4 * 6 + 4 * 2


def test_a_crash_in_the_last_sample_loses_no_step(fork, unbroken):
    assert "planted" in fork.train(FAULT="raise_in_sample:30:0", code=1)
    assert fork.saved_steps()[-1] == 30
    fork.train()
    assert_same_run(fork, unbroken())


@pytest.mark.parametrize(
    ("processes", "target", "number"),
    [
        (0, "all", signal.SIGINT),
        (0, "all", signal.SIGTERM),
        (2, "launcher", signal.SIGHUP),
        (2, "launcher", signal.SIGTERM),
        (2, "rank", signal.SIGUSR1),
        (2, "all", signal.SIGINT),
    ],
)
def test_a_signal_saves_and_stops(fork, unbroken, processes, target, number):
    job = fork.start("--workers 1", processes, literal=target == "launcher", FAULT=f"wait:7:{max(processes - 1, 0)}")
    rank, family = pid_in(job, fork.folder / "waiting"), job.family()
    if target == "all":
        job.signal_all(number)
    else:
        os.kill(rank if target == "rank" else job.process.pid, number)
    if target == "launcher":
        job.wait_until(lambda: job.output.count("closing signal") >= 2)
    (fork.folder / "waiting").unlink()
    output = job.finish(None if processes else 128 + number)
    wait_until_gone(family)
    step = fork.saved_steps()[-1]
    assert step in (7, 8) and fork.records()[-1]["step"] == step
    assert f"at step {step}, stopped by {number.name}" in output
    assert 'train.py", line' not in output
    if target == "rank":
        assert str(128 + number) in re.findall(r"exitcode\s+: (-?\d+)", output)
    fork.train()
    assert_same_state(fork.checkpoint(), unbroken().checkpoint(), 1e-5 if processes else 0)


def test_a_signal_cuts_the_last_validation_short_and_the_rerun_does_it(fork, unbroken):
    flags = "--val-size 3000 --eval-every 0"  # 90 seconds, while it is slow
    job = fork.start(flags, 2, FAULT="slow_validation:30:1")
    os.kill(pid_in(job, fork.folder / "validating"), signal.SIGTERM)
    assert "at step 30, stopped by SIGTERM" in job.finish(None)
    assert fork.records()[-1]["step"] == 30 and "val/loss" not in fork.records()[-1]
    fork.train(flags)
    assert [r["step"] for r in fork.records()] == [r["step"] for r in unbroken().records()]
    assert fork.records()[-1]["val/items"] == 3000 and fork.checkpoint("best")["step"] == 30


def test_a_signal_cuts_a_sample_short_and_wandb_gets_the_redone_record(fork, wandb_server):
    flags = "--save-every 0 --trackers wandb"
    job = fork.start(flags, FAULT="wait_in_sample:20:0", **wandb_server.env)
    os.kill(pid_in(job, fork.folder / "waiting"), signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert fork.saved_steps() == [20]
    fork.train(flags, **wandb_server.env)
    for rows in (fork.records(), wandb_server.rows()):
        assert [row["step"] for row in rows if "val/loss" in row and "sample" in row] == [10, 20, 30]


def test_a_second_ctrl_c_stops_at_once(fork):
    job = fork.start(FAULT="wait:7:0")
    pid = pid_in(job, fork.folder / "waiting")
    job.wait_until(lambda: job.process.poll() is not None or os.kill(pid, signal.SIGINT))
    job.finish(-signal.SIGINT)
    assert fork.saved_steps() == [5]


def test_ranks_do_not_outlive_a_killed_launcher(fork):
    job = fork.start("--steps 1000000 --save-every 0 --eval-every 0", 2)
    job.wait_until(fork.records)
    family = job.family()
    try:
        job.process.kill()
        wait_until_gone(family)
    finally:
        for member in family:
            if member.is_running():
                member.kill()
    assert fork.saved_steps() == [fork.records()[-1]["step"]]


def test_more_processes_continue_the_same_run(fork, unbroken):
    copy_run(unbroken(), fork, up_to=20)
    fork.train("", 3, base=BARE)
    assert_same_state(fork.checkpoint(), unbroken().checkpoint(), 1e-5)


def test_a_saved_micro_batch_size_gives_way_to_more_processes(fork):
    fork.train("--steps 2", base=BARE)
    assert "it is now 32, so the random draws differ" in fork.train("--steps 4", 2, base=BARE)
    assert fork.checkpoint(4)["config"]["train"]["micro_batch_size"] == 32


def test_new_flags_take_effect_and_are_named(fork, unbroken):
    copy_run(unbroken(), fork)
    flags = "--steps 31 --lr 0.5 --weight-decay 0.2 --momentum 0 --decay-fraction 0 --train-size 1"
    output = fork.train(flags, base=BARE)
    assert "--lr changes from 0.1 to 0.5" in output and "--batch-size keeps its saved value 24" in output
    before, after = fork.checkpoint(30)["model"], fork.checkpoint(31)["model"]
    # The one example has no targets, so only the new weight decay moves anything.
    torch.testing.assert_close(after["layers.0.weight"], before["layers.0.weight"] * (1 - 0.5 * 0.2))
    torch.testing.assert_close(after["layers.0.bias"], before["layers.0.bias"] * (1 - 0.25 * 0.2))


def test_more_steps_extend_a_run_cleanly(fork, unbroken):
    fork.train("--steps 20 --decay-fraction 0")
    fork.train("--decay-fraction 0.2")
    assert_same_run(fork, unbroken())


def test_what_cannot_load_is_refused_and_a_finished_run_is_left_alone(fork, unbroken):
    copy_run(unbroken(), fork)
    before = fork.snapshot()
    assert "--width changes from 16" in fork.refusal("--width 8 --steps 40")
    assert "it is another SGD" in fork.refusal("--adam --steps 40")
    output = fork.train("--lr 0.5")
    assert "at step 30, the run is finished" in output and "--steps with more than 30" in output
    assert fork.snapshot() == before


def test_the_best_checkpoint_holds_across_restarts(fork, unbroken):
    copy_run(unbroken(), fork)
    best = min((r["val/loss"], r["step"]) for r in fork.records() if "val/loss" in r)[1]
    fork.train("--steps 35 --loss-gain 100")
    assert fork.records()[-1]["val/loss"] > 1 and fork.checkpoint("best")["step"] == best

    for path in fork.run_dir.glob("checkpoints/step_*"):
        path.unlink()
    fork.train("--steps 1 --width 3")  # a run that starts over does not inherit it
    assert fork.checkpoint("best")["step"] == 1


def test_max_restarts_comes_back_by_itself(fork, unbroken):
    fork.train("", 2, torchrun="--standalone --max-restarts 1", FAULT="kill_once:13:1")
    assert (fork.folder / "killed").exists()
    assert_same_run(fork, unbroken("", 2))
    assert "give an --out-dir" in fork.refusal("", 1, base="", torchrun="--standalone --max-restarts 1")


def test_a_rank_that_raises_ends_the_job_with_its_traceback(fork):
    assert "ZeroDivisionError: planted" in fork.train("--workers 1", 2, FAULT="raise:7:1", ENDLESS_JOINS="", code=None)


@pytest.mark.parametrize("processes", [0, 2])
def test_a_hang_ends_at_the_timeout(fork, processes):
    fault = f"hang:7:{max(processes - 1, 0)}"
    output = fork.train("--timeout 4", processes, FAULT=fault, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="3", code=None)
    assert "no progress for --timeout 4 seconds" in output and "in misbehave" in output and fork.saved_steps() == [5]


@pytest.mark.parametrize(
    ("processes", "fault", "flags", "message", "saved"),
    [
        (2, "inf_loss:7:1", "", "not finite at step 7;", [5]),
        (0, "nan_gradient:7:0", "", "not finite at step 7;", [5]),
        (0, "inf_loss:7:0", "--amp fp16", "not finite at step 7;", [5]),
        (0, "nan_buffer:7:0", "--extras", "norm.running_var is not finite at step 10", [5]),
        (0, "none:0:0", "--amp fp16 --loss-gain 1e30", "not finite at step 26;", [15, 20, 25]),
    ],
)
def test_non_finite_values_stop_the_run_unsaved(fork, processes, fault, flags, message, saved):
    assert message in fork.refusal(f"--log-every 100 {flags}", processes, FAULT=fault)
    assert fork.saved_steps() == saved


def test_damaged_checkpoints_fall_back_or_refuse(fork, unbroken):
    copy_run(unbroken(), fork)
    paths = {step: fork.run_dir / f"checkpoints/step_{step:08d}.pt" for step in (20, 25, 30)}
    weights = fork.checkpoint(25)["model"]["layers.0.weight"].numpy().tobytes()
    paths[25].write_bytes(paths[25].read_bytes().replace(weights, weights[::-1]))
    os.truncate(paths[30], 1000)
    output = fork.train()
    assert "step_00000030.pt is damaged" in output and "step_00000025.pt is damaged" in output
    assert_same_run(fork, unbroken())

    torch.save(fork.checkpoint() | {"format": 99}, paths[30])
    assert "format 99" in fork.refusal()

    class RunsCode:
        def __reduce__(self):
            return os.mkdir, (str(fork.folder / "ran"),)

    for path in paths.values():
        torch.save({"format": 1, "model": RunsCode()}, path)
    before = fork.snapshot()
    assert "no checkpoint that loads" in fork.refusal()
    assert fork.snapshot() == before and not (fork.folder / "ran").exists()


def test_a_passing_read_error_is_not_taken_for_damage(fork, unbroken):
    copy_run(unbroken(), fork)
    before = fork.snapshot()
    output = fork.refusal("--steps 40", FAULT="stale_file:0:0")
    assert "cannot read run/checkpoints/step_00000030.pt (Stale file handle)" in output
    assert fork.snapshot() == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_ends_all_ranks_and_keeps_the_earlier_checkpoint(fork):
    assert "No space left on device" in fork.refusal("--keep 1", 2, FAULT="full_disk:10:0")
    assert [path.name for path in fork.run_dir.glob("checkpoints/*") if not path.is_symlink()] == ["step_00000005.pt"]
    assert fork.checkpoint(5)["step"] == 5


def test_a_second_job_is_refused_and_a_killed_one_leaves_no_lock(fork, unbroken):
    first = fork.start("--workers 1", FAULT="wait:7:0")
    pid_in(first, fork.folder / "waiting")
    assert "another job is using run" in fork.refusal()
    workers = first.signal_all(signal.SIGSTOP)[1:]
    try:
        first.process.kill()  # its frozen worker lives on, with all the files that it inherited
        fork.train()
    finally:
        for worker in workers:
            worker.kill()
    assert_same_run(fork, unbroken())


def test_two_nodes_train_and_restart_together(fork, unbroken):
    for node in start_nodes([fork, fork], "", "--max-restarts 2", [{"FAULT": "kill_once:13:1"}] * 2):
        node.finish()
    assert (fork.folder / "killed").exists()
    assert_same_run(fork, unbroken("", 2))


@pytest.mark.parametrize("difference", ["checkpoint", "data"])
def test_nodes_that_differ_are_refused(fork, unbroken, tmp_path, difference):
    other = Fork(tmp_path / "other")
    other.jobs = fork.jobs
    if difference == "checkpoint":
        copy_run(unbroken(), fork, up_to=20)
        copy_run(unbroken("", 2), other, up_to=20)
    nodes = start_nodes([fork, other], envs=[{}, {"EXTRA_EXAMPLES": str(int(difference == "data"))}])
    cause = {"checkpoint": "the checkpoint", "data": "the training set's size"}[difference]
    for node in nodes:
        assert cause in node.finish(None)


def test_ranks_that_cannot_connect_name_the_setting_to_change(fork):
    output = fork.refusal("", 2, GLOO_SOCKET_IFNAME="missing0")
    assert "missing0" in output and "set GLOO_SOCKET_IFNAME" in output


def test_init_from_starts_at_the_ema_weights_until_the_run_has_its_own(fork, unbroken):
    source = unbroken("--extras")
    fork.train(f"--init-from {source.run_dir} --steps 2 --lr 0")
    saved = fork.checkpoint(2)
    assert saved["config"]["model"]["extras"] and fork.records()[0]["step"] == 2
    for part in ("model", "ema"):
        assert torch.equal(saved[part]["layers.0.weight"], source.checkpoint()["ema"]["layers.0.weight"])
    assert "starting from run/checkpoints/step_00000002.pt" in fork.train(f"--init-from {source.run_dir} --steps 3")


def test_eval_only_changes_no_history(fork, unbroken):
    copy_run(unbroken(), fork, up_to=20)
    before, record = fork.snapshot(), next(r for r in fork.records() if r["step"] == 20)
    assert f"val/loss {record['val/loss']:.5g}" in fork.train("--eval-only", 2)
    sample = {fork.run_dir / "eval/step_00000020.txt": before[fork.run_dir / record["sample"]]}
    after = fork.snapshot()
    assert json.loads(after.pop(fork.run_dir / "eval/metrics.jsonl"))["val/loss"] == pytest.approx(record["val/loss"])
    assert after == before | sample


def test_resuming_at_step_ten_million_replays_nothing(fork, unbroken):
    copy_run(unbroken(), fork)
    saved = fork.checkpoint()
    saved["step"] = saved["record"]["step"] = 10**7
    saved["batches"] |= {"examples": 24 * 10**7, "micro_batches": 5 * 10**7}
    torch.save(saved, fork.run_dir / "checkpoints/step_10000000.pt")
    fork.train(f"--steps {10**7 + 2} --train-size {10**8}", TRACE="trace")
    assert len(read_lines(fork.folder / "trace")) == 10 and fork.records()[-1]["step"] == 10**7 + 2
