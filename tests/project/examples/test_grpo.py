"""examples/grpo against a plain loop, which takes only the order of the prompts and the seeds from the template."""

import sys

import pytest
import torch

from harness import BARE, ROOT, assert_same_run, import_file
from plumbing.data.order import examples_at
from plumbing.seeds import FORWARD, SETUP, seed_all

GRPO = ROOT / "examples/grpo"
STEPS, PROMPTS, WIDTH, RATE, CLIP = 16, 3, 8, 0.02, 0.02
FLAGS = f"--steps {STEPS} --batch-size {PROMPTS} --micro-batch-size 1 --group-size 2 --width {WIDTH} --clip {CLIP}"
FLAGS += f" --lr {RATE} --warmup-steps 0 --decay-fraction 0 --max-grad-norm 0 --log-every 1 --save-every 8"


def plain_loop():
    """Returns the policy, and for each step its mean reward and the places of the groups that it kept."""
    data, model = (import_file(GRPO / name) for name in ("data.py", "model.py"))
    dataset, _, info = data.build_datasets(data.DataConfig())
    seed_all(0, SETUP, FORWARD, "cpu")
    policy = model.build_model(model.ModelConfig(WIDTH), info)
    optimizer = torch.optim.AdamW(policy.parameters(), RATE, weight_decay=0.01)
    mean_rewards, kept = [], []
    for first in range(0, STEPS * PROMPTS, PROMPTS):
        groups, earned = {}, []
        for place, index in enumerate(examples_at(0, len(dataset), first, PROMPTS)):
            seed_all(0, first + place, FORWARD, "cpu")
            prompts = dataset[index].expand(2, -1)
            answers = policy.answer(prompts)
            rewards = (answers == torch.tensor(sorted(dataset[index].tolist()))).float().mean(1, keepdim=True)
            earned.append(rewards.mean().item())
            if rewards[0] != rewards[1]:
                old = policy.log_probs(prompts, answers).detach()
                groups[place] = prompts, answers, old, (rewards - rewards.mean()) / rewards.std()
        mean_rewards.append(sum(earned) / PROMPTS)
        kept.append(set(groups))
        for _ in range(2):
            for parameter in policy.parameters():
                parameter.grad = torch.zeros_like(parameter)
            if groups:
                prompts, answers, old, advantages = map(torch.cat, zip(*groups.values(), strict=True))
                ratios = (policy.log_probs(prompts, answers) - old).exp()
                bounded = torch.where(advantages > 0, ratios.clamp(max=1 + CLIP), ratios.clamp(min=1 - CLIP))
                (-bounded * advantages).mean().backward()
            optimizer.step()
    return policy, mean_rewards, kept


@pytest.mark.parametrize("processes", [0, 2])
def test_it_is_the_plain_loop_and_resumes_exactly(fork, processes):
    policy, mean_rewards, kept = plain_loop()
    # Rank 1 has place 1, and rank 0 the others: either is left with no group, and so are both.
    assert {1} in kept and {0, 2} in kept and set() in kept[1:]

    import_file(ROOT / "examples/run.py").make_fork("grpo", fork.folder)
    fork.train(FLAGS, processes, base=BARE)
    torch.testing.assert_close(fork.checkpoint(STEPS)["model"], policy.state_dict(), rtol=0, atol=1e-4)
    assert [record["train/reward"] for record in fork.records()] == pytest.approx(mean_rewards)
    assert any(record.get("train/clipped") for record in fork.records())

    whole = fork.go_back_to(8)
    fork.train(FLAGS, processes, base=BARE)
    assert_same_run(fork, whole, STEPS)


def test_the_reward_rises(fork):
    fork.spawn(sys.executable, ROOT / "examples/run.py", "grpo", *BARE.split(), "--steps", 120).finish()
    first, *_, last = (record["train/reward"] for record in fork.records())
    assert 0 < first < last - 0.2 < 0.8
