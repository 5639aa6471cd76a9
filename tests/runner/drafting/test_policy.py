"""The draft policy, on simulated steps whose acceptance and costs are known."""

import random

import pytest
import torch

from omnirun.runner.drafting.policy import DraftPolicy, Outcome

LONGEST = 6


def simulate(policy, tokens, acceptance, cost, batch=1, slowness=1, setup=0):
    """The speed of making so many tokens for each request, as a multiple of that without drafts."""
    generator = random.Random(0)
    made = seconds = 0
    while made < tokens:
        length = policy.choose(batch)
        runs = [next((n for n in range(length) if generator.random() >= acceptance), length) for _ in range(batch)]
        step_s = (1 + length * cost + (setup if length else 0)) * generator.uniform(0.9, 1.1)
        policy.record(batch, Outcome(slowness * step_s, 1, length, sum(runs), sum(run < length for run in runs)))
        made += 1 + sum(runs) / batch
        seconds += step_s
    return made / seconds


def new_policy():
    return DraftPolicy(LONGEST, torch.device("cpu"), adaptive=True)


@pytest.mark.parametrize("cost", [0.05, 0.35, 1.5])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.85, 1])
def test_it_comes_near_the_best_fixed_length(acceptance, cost):
    best = max(sum(acceptance**n for n in range(k + 1)) / (1 + k * cost) for k in range(LONGEST + 1))
    assert simulate(new_policy(), 3000, acceptance, cost) > 0.93 * best


def test_a_dear_first_draft_does_not_keep_the_drafts_short():
    best = max(sum(0.85**n for n in range(k + 1)) / (1.3 + k * 0.25) for k in range(1, LONGEST + 1))
    assert simulate(new_policy(), 3000, 0.85, 0.25, setup=0.3) > 0.97 * best


@pytest.mark.parametrize("cost", [0.05, 0.35, 1.5])
def test_a_drafter_that_is_always_wrong_loses_under_5_percent(cost):
    assert simulate(new_policy(), 256, 0, cost) > 0.95


def test_drafts_come_back_when_they_pay_again():
    policy = new_policy()
    simulate(policy, 1000, 0, 0.3)
    assert simulate(policy, 1000, 0.9, 0.3) > 1.4


def test_a_machine_whose_speed_changes_does_not_mislead_it():
    steady, drifting = new_policy(), new_policy()
    expected = sum(simulate(steady, 150, 0.85, 0.35) for _ in range(20))
    assert sum(simulate(drifting, 150, 0.85, 0.35, slowness=x) for x in (1, 2) * 10) > 0.98 * expected


def test_a_large_batch_gets_no_drafts_and_a_small_one_fewer():
    policy = new_policy()
    for batch in 4, 32:
        simulate(policy, 50, 1, 0.05, batch)
    assert (policy.choose(4), policy.choose(32)) == (3, 0)
