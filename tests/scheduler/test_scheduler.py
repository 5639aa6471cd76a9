from hypothesis import given
from hypothesis import strategies as st

from omnirun.config.schema import SchedulerConfig
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler
from tests.helpers.bare_requests import request


def step(scheduler):
    """Plans a step, and reports a token for each request that has fed all its rows."""
    plan = scheduler.schedule()
    for key in plan.num_scheduled_tokens:
        if (sequence := scheduler.sequences[key]).num_computed == sequence.num_tokens:
            scheduler.record(key, [[1000 + key]])
    return plan


def test_new_requests_go_whole_and_known_ones_as_differences():
    scheduler = Scheduler(SchedulerConfig(max_batch=2, max_step_tokens=6), BlockPool(size=9, block_size=4))
    for key, length in enumerate([4, 9, 1]):
        scheduler.add(request(key, length, max_tokens=3))

    first, second = step(scheduler), step(scheduler)
    assert [(new.request.key, new.block_ids) for new in first.new_requests] == [(0, [1]), (1, [2, 3, 4])]
    assert (first.num_scheduled_tokens, second.num_scheduled_tokens) == ({0: 4, 1: 2}, {0: 1, 1: 5})
    cached = second.cached_requests
    assert (cached.keys, cached.num_computed_tokens, cached.new_block_ids) == ([0, 1], [4, 2], [[5], []])
    assert second.new_requests == []

    scheduler.finish(0)
    third = step(scheduler)
    assert (third.finished_keys, third.num_scheduled_tokens) == ([0], {1: 2, 2: 1})


def test_a_lower_priority_number_goes_first_and_displaces_a_higher_one():
    scheduler = Scheduler(SchedulerConfig(max_batch=2), BlockPool(size=50, block_size=4))
    for key, priority in enumerate([5, 1, 3, 3]):
        scheduler.add(request(key, 4, 9, priority))
    assert list(step(scheduler).num_scheduled_tokens) == [1, 2]
    scheduler.add(request(4, 4, 9, priority=3))
    assert step(scheduler).preempted_keys == []
    scheduler.add(request(5, 4, 9, priority=2))
    plan = step(scheduler)
    assert (plan.preempted_keys, list(plan.num_scheduled_tokens)) == ([2], [1, 5])
    scheduler.finish(1)
    [back] = step(scheduler).new_requests
    assert (back.request.key, back.request.num_output) == (2, 2)


def test_the_prefix_cache_forgets_the_ends_of_old_prompts_first():
    scheduler = Scheduler(SchedulerConfig(), BlockPool(size=50, block_size=4, max_idle=2))
    for key in range(2):
        scheduler.add(request(key, 17, 1))
        [new] = step(scheduler).new_requests
        scheduler.finish(key)
    assert new.num_computed_tokens == scheduler.counts.prefix_hit_tokens == 8


@given(
    sizes=st.lists(st.tuples(st.integers(1, 30), st.integers(0, 10), st.integers(0, 1)), min_size=1, max_size=12),
    max_batch=st.integers(1, 5),
    max_step_tokens=st.integers(1, 20),
    blocks=st.integers(10, 30),
)
def test_every_request_finishes_within_the_limits(sizes, max_batch, max_step_tokens, blocks):
    scheduler = Scheduler(SchedulerConfig(max_batch=max_batch, max_step_tokens=max_step_tokens), BlockPool(blocks, 4))
    left = {key: length + max(tokens - 1, 0) for key, (length, tokens, _) in enumerate(sizes)}
    for key, size in enumerate(sizes):
        scheduler.add(request(key, *size))
    held, fed = {}, dict.fromkeys(left, 0)
    while left:
        plan = step(scheduler)
        assert 0 < sum(plan.num_scheduled_tokens.values()) <= max_step_tokens
        for key in plan.preempted_keys:
            del held[key]
            fed[key] = 0
        held |= {new.request.key: list(new.block_ids) for new in plan.new_requests}
        for key, block_ids in zip(plan.cached_requests.keys, plan.cached_requests.new_block_ids, strict=True):
            held[key] += block_ids
        in_use = [block for block_ids in held.values() for block in block_ids]
        assert len(held) <= max_batch
        assert len(set(in_use) - {0}) == len(in_use) == blocks - scheduler.pool.num_free
        for key, count in plan.num_scheduled_tokens.items():
            fed[key] += count
            assert fed[key] <= min(left[key], 4 * len(held[key]))
            if fed[key] == left[key]:
                scheduler.finish(key)
                del left[key], held[key]
    assert scheduler.pool.num_free == blocks
