"""Listeners' audio comes in time. The clock is the test's own, and a step moves it by what the step would cost."""

import contextlib
import itertools
import math
import random
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import attrs
import numpy as np
import pytest

from omnirun import Request
from omnirun.config.schema import SchedulerConfig
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.pacer import Pacer
from omnirun.engine.step.protocols import ABORT, Listener, Submission
from omnirun.runner.parts.audio_streamer import ChunkedAudioStreamer
from omnirun.scheduler.block_pool import BlockPool
from omnirun.scheduler.scheduler import Scheduler
from omnirun.scheduler.status import RequestStatus
from tests.helpers.bare_requests import request
from tests.helpers.support import TINY_TTS, assert_idle, build, joined

FRAME_S = 0.08
CHUNK_FRAMES = ChunkedAudioStreamer.Config().chunk_frames


class Cost(NamedTuple):
    """Seconds for each of the things in a step."""

    step: float
    row: float
    prefill: float  # once in a step that has any
    prefill_token: float
    codec_call: float
    codec_frame: float

    def of(self, plan, chunks):
        """`chunks` are the numbers of frames that requests sent to the codec."""
        counts = plan.num_scheduled_tokens.values()
        prefill_tokens = sum(counts) - len(counts)
        talker = self.step + self.row * len(counts) + self.prefill * bool(prefill_tokens)
        codec = self.codec_call * len(set(chunks)) + self.codec_frame * sum(chunks)
        return talker + self.prefill_token * prefill_tokens + codec if counts else 0


def cpu(rtf):
    """At an RTF of 0.4 for one request, 15 have 2.1, and a prefill takes 5 ms a token."""
    return Cost(*(ms / 1000 * rtf / 0.4 for ms in (21.5, 3.7, 0, 5, 6, 6)))


GPU = Cost(step=0.004, row=0.00004, prefill=0.015, prefill_token=0.00002, codec_call=0.001, codec_frame=0.00002)


def least_slack(segments, speed=1):
    """Plays segments in turn, each a list of (arrival, seconds of audio). A result below 0 is an underrun."""
    chunks = [chunk for segment in segments for chunk in segment]
    played_until = chunks[0][0] + chunks[0][1] / speed
    least = math.inf
    for arrival, seconds in chunks[1:]:
        least = min(least, played_until - arrival)
        played_until = max(played_until, arrival) + seconds / speed
    return least


class Spoken:
    """A request of the simulation, with what the pacer reads of a RequestState. A frame is one sample."""

    def __init__(self, sequence, listener):
        self.sequence = sequence
        self.key = sequence.key
        self.request = sequence.request
        self.submission = SimpleNamespace(listener=listener)
        self.num_samples = 0
        self.chunks = []

    @property
    def status(self):
        return self.sequence.status

    def next_chunk(self):
        """The frames that go to the codec after the token just sampled."""
        made = self.sequence.num_tokens - self.request.prompt.length
        ready = made - self.num_samples
        size = CHUNK_FRAMES[min(len(self.chunks), len(CHUNK_FRAMES) - 1)]
        return ready if ready == size or made == self.request.max_tokens else 0


class Simulation:
    """The real scheduler and pacer, without a model."""

    def __init__(self, cost, max_batch=32, paced=True, num_blocks=5000):
        self.cost = cost
        self.paced = paced
        self.now = 0.0
        self.scheduler = Scheduler(SchedulerConfig(max_batch=max_batch), BlockPool(num_blocks, block_size=16))
        self.pacer = Pacer(self.scheduler, 1 / FRAME_S, 1, lambda: self.now)
        self.requests = []
        self.random = random.Random(0)

    def add(self, frames, listener=None, priority=0, prompt=None):
        prepared = request(len(self.requests), prompt or 10 + frames // 3, frames, priority)
        spoken = Spoken(self.scheduler.add(prepared), listener if self.paced else None)
        self.requests.append(spoken)
        self.pacer.add(spoken)
        return spoken

    def add_text(self, num_segments=16, speed=1, **options):
        """Sixteen segments are about 4,000 characters."""
        listener = Listener(speed)
        return [self.add(self.random.randint(120, 250), listener, **options) for _ in range(num_segments)]

    def add_job(self, count, **options):
        return [self.add(self.random.randint(40, 250), **options) for _ in range(count)]

    def step(self):
        plan = self.scheduler.schedule(limits=self.pacer.begin_step())
        assert plan.num_scheduled_tokens or plan.finished_keys or plan.preempted_keys, "the loop would spin"
        for new in plan.new_requests:
            self.pacer.watch(self.requests[new.request.key])
        chunks = {}
        for spoken in (self.requests[key] for key in plan.num_scheduled_tokens):
            if spoken.sequence.num_computed == spoken.sequence.num_tokens:
                self.scheduler.record(spoken.key, [[0]])
                if frames := spoken.next_chunk():
                    chunks[spoken] = frames
        self.now += self.cost.of(plan, chunks.values())
        for spoken, frames in chunks.items():
            spoken.num_samples += frames
            spoken.chunks.append((self.now, frames * FRAME_S))
            if spoken.num_samples == spoken.request.max_tokens:
                self.scheduler.finish(spoken.key)
                self.pacer.watch(spoken)
        self.pacer.end_step(plan)
        return plan

    def run(self, seconds=math.inf):
        end = self.now + seconds
        while self.scheduler.has_work and self.now < end:
            self.step()

    def beside_streams(self, num_clients, add_others):
        """Clients stream short sentences back to back, until the others end. Returns their time and the slack."""
        sentences = []
        current = {}
        others = []
        for step in range(3000):
            for client in range(min(num_clients, step // 7 + 1)):
                if client not in current or current[client].status is RequestStatus.FINISHED:
                    current[client] = self.add(self.random.randint(20, 45), Listener())
                    sentences.append(current[client])
            if step == 60:
                others = add_others(self)
                asked_at = self.now
            self.step()
            if others and all(other.status is RequestStatus.FINISHED for other in others):
                return self.now - asked_at, min(least_slack([x.chunks]) for x in sentences if x.chunks)
        pytest.fail("a request waited for as long as the streams went on")

    def play(self, text, speed=1):
        while any(spoken.status is not RequestStatus.FINISHED for spoken in text):
            self.step()
        return least_slack([spoken.chunks for spoken in text], speed)


@pytest.mark.parametrize("rtf", [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.69])
@pytest.mark.parametrize("prompt", [None, 400], ids=["short prompts", "a long reference"])
def test_a_long_text_plays_without_an_underrun_only_when_paced(rtf, prompt):
    paced, unpaced = Simulation(cpu(rtf)), Simulation(cpu(rtf), paced=False)
    prompt = prompt and min(prompt, int(100 / rtf))  # one segment's lead must cover the next one's prefill
    assert paced.play(paced.add_text(prompt=prompt)) > 0
    assert unpaced.play(unpaced.add_text(prompt=prompt)) < 0


def test_the_first_chunks_come_in_time_where_each_call_of_the_codec_is_costly():
    simulation = Simulation(cpu(0.4)._replace(step=0.018, row=0.005, codec_call=0.019, codec_frame=0.025))
    assert simulation.play([simulation.add(70, Listener())]) > 0
    assert 0.68 < simulation.now / (70 * FRAME_S) < 0.7


def test_later_segments_are_batched_once_there_is_slack():
    simulation = Simulation(cpu(0.4))
    text = simulation.add_text()
    simulation.play(text)
    audio_s = sum(spoken.num_samples for spoken in text) * FRAME_S
    assert simulation.now < 0.25 * audio_s


def test_a_listener_who_plays_faster_gets_audio_faster():
    simulation = Simulation(cpu(0.3))
    assert simulation.play(simulation.add_text(speed=2), speed=2) > 0


@pytest.mark.parametrize("rtf", [0.1, 0.2, 0.4])
@pytest.mark.parametrize("delay_s", [0, 0.1, 0.6, 2, 10, 30])
@pytest.mark.parametrize("max_batch", [2, 32])
def test_a_second_client_starts_soon_and_neither_stutters(rtf, delay_s, max_batch):
    simulation = Simulation(cpu(rtf), max_batch)
    first = simulation.add_text(10)
    simulation.run(delay_s)
    asked_at = simulation.now
    second = simulation.add_text(4)
    assert simulation.play(first) > 0
    assert simulation.play(second) > 0
    assert second[0].chunks[0][0] - asked_at < 2


@pytest.mark.parametrize("rtf", [0.05, 0.1, 0.2, 0.4, 0.69])
def test_a_stream_that_arrives_during_a_job_does_not_stutter(rtf):
    simulation = Simulation(cpu(rtf))
    job = simulation.add_job(200)
    simulation.run(20)
    asked_at = simulation.now
    text = simulation.add_text(4)
    assert simulation.play(text) > 0
    assert text[0].chunks[0][0] - asked_at < 1
    # The job went on meanwhile.
    assert any(asked_at < spoken.chunks[-1][0] < simulation.now for spoken in job if spoken.chunks)


def test_a_job_does_not_burst_in_between_two_segments_that_are_submitted_in_turn():
    simulation = Simulation(cpu(0.5))
    listener = Listener()
    first = simulation.add(40, listener)
    simulation.add_job(40)
    simulation.play([first])
    simulation.step()
    assert simulation.play([first, simulation.add(100, listener)]) > 0


@pytest.mark.parametrize("work", ["a long text", "streams", "streams during a job"])
def test_a_gpu_keeps_its_throughput(work):
    def finished_at(paced):
        simulation = Simulation(GPU, max_batch=64, paced=paced)
        if work == "a long text":
            simulation.add_text(128)
        elif work == "streams":
            for _ in range(200):
                simulation.add_text(1)
        else:
            simulation.add_job(400)
            for _ in range(20):
                simulation.run(0.3)
                simulation.add_text(1)
        simulation.run()
        return simulation.now

    assert finished_at(paced=True) < 1.05 * finished_at(paced=False)


def test_a_listener_holds_no_request_with_a_lower_priority_number():
    simulation = Simulation(cpu(1.5))
    heard = simulation.add(100, Listener(), priority=1)
    simulation.run(1)
    before, equal = simulation.add_job(5, priority=0), simulation.add_job(5, priority=1)
    steps = [set(simulation.step().num_scheduled_tokens) for _ in range(20)]
    assert all(keys >= {spoken.key for spoken in [heard, *before]} for keys in steps)
    assert all(len(keys & {spoken.key for spoken in equal}) <= 2 for keys in steps)
    simulation.run()
    assert all(spoken.status is RequestStatus.FINISHED for spoken in equal)


def test_a_listener_with_plenty_to_play_takes_its_turn_in_the_queue():
    simulation = Simulation(GPU, max_batch=1)
    listener = Listener()
    first = simulation.add(200, listener)
    other = simulation.add(50)
    second = simulation.add(200, listener)
    simulation.run()
    assert first.chunks[-1] < other.chunks[0] < other.chunks[-1] < second.chunks[0]
    assert simulation.scheduler.counts.preemptions == 0


def test_a_request_without_a_listener_goes_before_later_segments():
    simulation = Simulation(cpu(0.4), max_batch=4)
    simulation.add_text()
    simulation.run(6)
    other = simulation.add(50)
    simulation.run(0.5)
    assert other.chunks


def test_a_listener_that_waits_for_text_holds_nobody():
    simulation = Simulation(cpu(0.69))
    heard = simulation.add(100, Listener())
    job = simulation.add_job(5)
    simulation.run(1.2)
    assert not any(spoken.chunks for spoken in job)
    simulation.scheduler.pause(heard.key)
    assert set(simulation.step().num_scheduled_tokens) == {spoken.key for spoken in job}


def time_alone(cost, add):
    simulation = Simulation(cost)
    add(simulation)
    simulation.run()
    return simulation.now


@pytest.mark.parametrize(
    ("num_clients", "rtf", "max_batch", "have_time_to_spare"),
    [
        (1, 0.6, 32, True),
        (1, 1.5, 32, False),
        (2, 0.3, 32, True),
        (2, 0.5, 32, False),
        (2, 0.7, 32, False),
        (6, 0.15, 32, True),
        (6, 0.7, 32, False),
        (6, 0.1, 4, True),
        (6, 0.7, 4, False),
    ],
)
@pytest.mark.parametrize(("prompt", "priority"), [(None, 0), (400, 0), (None, 1)])
def test_a_request_beside_endless_streams_ends_within_ten_times_its_time_alone(
    num_clients, rtf, max_batch, have_time_to_spare, prompt, priority
):
    def add(simulation):
        return [simulation.add(50, prompt=prompt, priority=priority)]

    took_s, slack_s = Simulation(cpu(rtf), max_batch).beside_streams(num_clients, add)
    assert took_s < 10 * time_alone(cpu(rtf), add)
    assert slack_s > 0 or not have_time_to_spare


@pytest.mark.parametrize("rtf", [0.6, 0.63, 0.65, 0.69])
@pytest.mark.parametrize("delay_s", [0, 0.3, 0.7, 1.5])
def test_owed_seats_do_not_make_the_first_long_chunk_late(rtf, delay_s):
    simulation = Simulation(cpu(rtf))
    heard = simulation.add(60, Listener())
    simulation.run(delay_s)
    simulation.add_job(20)
    assert simulation.play([heard]) > 0


def test_a_short_request_does_not_wait_for_a_long_one_beside_streams():
    simulation = Simulation(cpu(0.7))
    long = simulation.add(2000, prompt=10)
    simulation.beside_streams(2, lambda simulation: [simulation.add(20)])
    assert 20 < long.num_samples < 200


def test_every_request_with_a_slot_has_its_least_share_beside_a_stream_that_never_keeps_up():
    simulation = Simulation(cpu(1.5), max_batch=6)
    job = [simulation.add(500, prompt=4) for _ in range(5)]
    simulation.step()
    heard = simulation.add(500, Listener())
    seats = Counter(key for _ in range(350) for key in simulation.step().num_scheduled_tokens)
    assert seats[heard.key] == 350
    assert all(9 <= seats[spoken.key] <= 11 for spoken in job)  # five share one seat for every seven of the stream's


def test_the_queue_keeps_its_place_in_the_rotation_while_streams_are_admitted():
    simulation = Simulation(cpu(0.7))
    for _ in range(20):
        simulation.add(2000, prompt=4)
    simulation.step()
    simulation.beside_streams(6, lambda simulation: [simulation.add(3, prompt=4)])
    assert simulation.now < 100


@pytest.mark.parametrize("seed", range(10))
def test_everything_ends_on_a_machine_that_is_too_slow_and_too_small(seed):
    draw = random.Random(seed)
    simulation = Simulation(cpu(draw.choice([0.1, 0.9, 3])), max_batch=draw.randint(1, 4), num_blocks=24)
    for _ in range(8):
        add = draw.choice([simulation.add_text, simulation.add_job])
        add(draw.randint(1, 3), priority=draw.randint(0, 2))
        simulation.run(draw.uniform(0, 10))
    simulation.run()
    assert all(spoken.num_samples == spoken.request.max_tokens for spoken in simulation.requests)
    assert simulation.scheduler.pool.num_free == 24


def test_a_step_does_not_look_at_the_streams_that_queue(monkeypatch):
    simulation = Simulation(GPU, max_batch=4)
    for _ in range(2000):
        simulation.add(20, Listener())
    simulation.step()
    looked_at = set()
    monkeypatch.setattr(Spoken, "status", property(lambda spoken: looked_at.add(spoken) or spoken.sequence.status))
    simulation.step()
    assert len(looked_at) == 4


@pytest.fixture(scope="module")
def talker():
    return build("ar_mtp", TINY_TTS, "scheduler.max_batch=4", mode="kernels").loop


@contextlib.contextmanager
def timed_loop(talker, monkeypatch, rtf, overlap):
    """A real step loop, and the clock that its steps move."""
    codec = talker.runner.context.model.speech.codec
    frame_s = codec.samples_per_frame / codec.sample_rate
    clock = SimpleNamespace(now=0.0, plan=None)
    execute_model, sample_tokens = talker.runner.execute_model, talker.runner.sample_tokens

    def execute(plan):
        clock.plan = plan
        execute_model(plan)

    def sample(*arguments):
        output = sample_tokens(*arguments)
        chunks = [len(samples) // codec.samples_per_frame for samples in output.get_output().audio.values()]
        clock.now += cpu(rtf).of(clock.plan, chunks) * frame_s / FRAME_S
        return output

    config = attrs.evolve(talker.scheduler.config, overlap=overlap)
    scheduler = Scheduler(config, BlockPool(talker.scheduler.pool.size, talker.scheduler.pool.block_size))
    loop = StepLoop(scheduler, talker.runner, talker.input_processor, clock=lambda: clock.now)
    with monkeypatch.context() as patch:
        patch.setattr(talker.runner, "execute_model", execute)
        patch.setattr(talker.runner, "sample_tokens", sample)
        yield loop, clock
    assert_idle(loop)


def say(loop, frames, deliver, seed=0, listener=None):
    request = Request(text="Hello there.", seed=seed, max_tokens=frames, ignore_eos=True)
    prepared = loop.input_processor.prepare(request, "")
    loop.add(Submission(request=prepared, deliver=deliver, index=seed, streams=True, listener=listener))
    return prepared.key


def speak(talker, monkeypatch, *, paced, overlap):
    """Five segments through a real step loop, and a sixth that is aborted. Returns the least slack and the audio."""
    listener = Listener() if paced else None
    chunks, arrivals = defaultdict(list), defaultdict(list)

    def deliver(chunk):
        chunks[chunk.index].append(chunk)
        arrivals[chunk.index].append((clock.now, len(chunk.audio) / chunk.sample_rate))

    with timed_loop(talker, monkeypatch, 0.55, overlap) as (loop, clock):
        keys = [say(loop, 36, deliver, index, listener) for index in range(6)]
        for step in itertools.takewhile(lambda _: loop.has_work, range(1000)):
            loop.step([lambda: loop.finish(keys[-1], ABORT)] if step == 5 else [])
    return least_slack([arrivals[index] for index in range(5)]), [joined(chunks[index]).audio for index in range(5)]


def test_the_step_loop_paces_a_real_talker_and_changes_no_audio(talker, monkeypatch):
    unpaced_slack, expected = speak(talker, monkeypatch, paced=False, overlap=False)
    slack, audio = speak(talker, monkeypatch, paced=True, overlap=False)
    _, overlapped_audio = speak(talker, monkeypatch, paced=True, overlap=True)
    assert unpaced_slack < 0 < slack
    np.testing.assert_allclose(audio, expected, atol=1e-5)
    np.testing.assert_allclose(overlapped_audio, expected, atol=1e-5)


@pytest.mark.parametrize(("num_clients", "overlap"), [(2, False), (6, True)])
def test_the_step_loop_ends_a_request_beside_endless_streams(talker, monkeypatch, num_clients, overlap):
    alone, beside = [], []
    with timed_loop(talker, monkeypatch, 0.7, overlap) as (loop, clock):
        say(loop, 12, alone.append)
        while loop.has_work:
            loop.step()
        alone_s = clock.now
        key = None
        while key is None or key in loop.requests:
            assert clock.now < 11 * alone_s
            while len(loop.requests.keys() - {key}) < num_clients:
                say(loop, 8, lambda chunk: None, listener=Listener())
            if key is None:
                key = say(loop, 12, beside.append)
            loop.step()
        loop.abort_all()
        while loop.has_work:
            loop.step()
    np.testing.assert_allclose(joined(beside).audio, joined(alone).audio, atol=1e-5)
