"""However long the rush of other requests lasts, a request that is passed over gets its share."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnirun.config.schema import SchedulerConfig
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler
from tests.helpers.bare_requests import request


class Traffic:
    """A scheduler whose requests end at their `max_tokens`."""

    def __init__(self, num_blocks=1000, **config):
        self.scheduler = Scheduler(SchedulerConfig(**config), BlockPool(num_blocks, block_size=4))
        self.ended = []
        self._keys = itertools.count()

    def add(self, length, max_tokens, priority=0):
        return self.scheduler.add(request(next(self._keys), length, max_tokens, priority)).key

    def step(self):
        scheduler = self.scheduler
        may_preempt = scheduler.may_preempt
        plan = scheduler.schedule()
        assert may_preempt or not plan.preempted_keys
        assert sum(plan.num_scheduled_tokens.values()) <= scheduler.config.max_step_tokens
        assert scheduler.num_running <= scheduler.config.max_batch
        assert not set(plan.preempted_keys) & set(plan.cached_requests.keys)
        for key in plan.num_scheduled_tokens:
            sequence = scheduler.sequences[key]
            if sequence.num_computed == sequence.request.max_positions:
                scheduler.finish(key)
                self.ended.append(key)
            elif sequence.num_computed == sequence.num_tokens:
                scheduler.record(key, [[0]])
        return plan

    def rush(self, keys, num_clients, size, max_steps):
        """Each client sends a request of `size` as soon as its last has ended. Returns the steps until `keys` end."""
        for steps in range(max_steps):
            if not self.scheduler.sequences.keys() & keys:
                return steps
            while len(self.scheduler.sequences.keys() - keys) < num_clients:
                self.add(*size)
            self.step()
        pytest.fail("a request waited for as long as the rush went on")


def test_a_batch_of_embeddings_gets_a_slot_among_more_clients_than_slots():
    traffic = Traffic(max_batch=4)
    batch = {traffic.add(8, 0, priority=1) for _ in range(17)}
    assert traffic.rush(batch, 6, (4, 50), 1000) < 3 * 50
    assert traffic.scheduler.counts.preemptions == 0


def test_small_requests_do_not_keep_the_blocks_from_a_large_one():
    traffic = Traffic(num_blocks=20)
    large = traffic.add(60, 16, priority=1)
    assert traffic.rush({large}, 8, (6, 9), 1000) < 60


@pytest.mark.parametrize("size", [(4, 20), (64, 0)], ids=["decodes", "prefills"])
def test_a_request_gets_some_of_a_token_budget_that_others_would_use_up(size):
    traffic = Traffic(max_step_tokens=4)
    key = traffic.add(4, 10, priority=1)
    assert traffic.rush({key}, 8, size, 1000) < 300


def test_a_prefill_that_is_always_cut_short_keeps_its_slot_in_the_end():
    traffic = Traffic(max_batch=1, max_step_tokens=4)
    key = traffic.add(40, 0, priority=1)
    for _ in range(20):
        traffic.add(4, 0)
        for _ in range(4):
            traffic.step()
    assert key in traffic.ended


@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_lower_priority_takes_no_more_than_its_share(max_batch):
    traffic = Traffic(max_batch=max_batch)
    batch = {traffic.add(4, 5, priority=1) for _ in range(20)}
    steps = traffic.rush(batch, 6, (4, 30), 2000)
    assert 20 * 5 / (steps * max_batch) == pytest.approx(1 / 8, abs=0.03)


def test_requests_that_come_together_run_strictly_by_priority():
    traffic = Traffic(max_batch=1)
    for priority in 3, 2, 1, 0:
        traffic.add(4, 100, priority)
    while traffic.scheduler.sequences:
        traffic.step()
    assert traffic.ended == [3, 2, 1, 0]


@given(
    sizes=st.lists(st.tuples(st.integers(1, 30), st.integers(0, 10), st.integers(0, 2)), min_size=1, max_size=4),
    rush=st.tuples(st.integers(1, 30), st.integers(0, 10), st.integers(-1, 0)),
    num_clients=st.integers(1, 8),
    max_batch=st.integers(1, 5),
    max_step_tokens=st.integers(1, 20),
    num_blocks=st.integers(10, 30),
)
def test_every_request_ends_during_any_rush(sizes, rush, num_clients, max_batch, max_step_tokens, num_blocks):
    traffic = Traffic(num_blocks, max_batch=max_batch, max_step_tokens=max_step_tokens)
    keys = set()
    for size in sizes:
        keys.add(traffic.add(*size))
        traffic.step()
    traffic.rush(keys, num_clients, rush, 5000)
