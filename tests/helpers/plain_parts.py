"""The simplest honest class for each of the seven protocols, written from their docstrings and public names alone."""

import attrs
import torch

from omnirun.models import ABSENT, CodecBatch, CodecState, linear
from omnirun.parts import AttentionMetadata, AudioChunk, Batch, CaptureCounts


@attrs.frozen
class NoSettings:
    pass


class PlainStore:
    Config = NoSettings

    def __init__(self, config, context):
        self.blank_row = torch.tensor(context.model.blank_row, device=context.device)
        self.rows = self.blank_row.repeat(context.num_slots, context.max_len + 1, 1)
        self.free_slots = list(range(context.max_batch))
        self.held = {}

    def admit(self, request):
        slot = self.held[request.key][1] if request.key in self.held else self.free_slots.pop(0)
        self.held[request.key] = request, slot
        prompt = torch.tensor(request.prompt.rows, device=self.rows.device)
        self.rows[slot] = self.blank_row
        self.rows[slot, : len(prompt)] = torch.where(prompt == ABSENT, self.blank_row, prompt)
        return slot

    def find(self, key):
        return self.held[key]

    def append(self, slots, positions, tokens):
        self.rows[slots, positions + 1, : tokens.shape[1]] = tokens

    def release(self, key):
        if key in self.held:
            _, slot = self.held.pop(key)
            self.free_slots.append(slot)


class PlainBatch:
    """Each span is a group of its own, and no batch is captured."""

    Config = NoSettings
    context_buckets = ()
    max_captured_rows = 1

    def __init__(self, config, context):
        self.device = context.device
        pages = -(-context.max_len // context.block_size)
        self.tables = torch.zeros(context.num_slots, pages, dtype=torch.int64, device=context.device)
        self.num_blocks = {}

    def admit(self, slot, request):
        self.tables[slot] = 0
        self.num_blocks[slot] = 0

    def add_blocks(self, slot, block_ids):
        for block_id in block_ids:
            self.tables[slot, self.num_blocks[slot]] = block_id
            self.num_blocks[slot] += 1

    def prepare(self, spans):
        slots, positions, groups, sample_rows = [], [], [], []
        for span in spans:
            slots += [span.slot] * span.length
            positions += range(span.start, span.start + span.length)
            groups.append((1, span.length, span.start + span.length))
            if span.samples:
                sample_rows += range(len(slots) - 1 - len(span.drafts), len(slots))
        placement = AttentionMetadata(self.tables, self._tensor(slots), self._tensor(positions), torch.tensor(groups))
        return Batch(spans, placement, self._tensor(sample_rows), capturable=False)

    def place(self, slots, positions, group):
        return AttentionMetadata(self.tables, slots, positions, torch.tensor([group]))

    def _tensor(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)


class PlainSampler:
    """Greedy and without penalties, whatever a request asks for. It keeps the biases, which hold the bans."""

    Config = NoSettings

    def __init__(self, config, context):
        self.forbidden = list(context.model.forbidden_token_ids)
        self.bias = torch.zeros(context.num_slots, context.vocab_size, device=context.device)

    def admit(self, slot, request):
        self.bias[slot] = 0
        for token_id, bias in request.sampling.logit_bias.items():
            self.bias[slot, token_id] = bias
        self.bias[slot, self.forbidden] = -torch.inf

    def __call__(self, logits, slots, positions):
        return (logits + self.bias[slots]).argmax(dim=1)


class PlainExporter:
    """Hidden states and token ids, at every position."""

    Config = NoSettings

    def __init__(self, config, context):
        pass

    def collect(self, spans, states, rows):
        exports = {}
        for row, span in spans.items():
            export = span.request.export
            start, stop = max(span.start, span.request.first_export), span.start + span.length
            if start >= stop:
                continue
            wanted = slice(row + start - span.start, row + span.length)
            tensors = {name: states[layer][wanted].float().clone() for name, layer in export.layers.items()}
            if "token_ids" in export.names:
                tensors["token_ids"] = rows[span.slot, start:stop, 0].to(torch.int64, copy=True)
            exports[span.request.key] = tensors
        return exports

    def finish(self, key):
        return {}


class PlainHead:
    """Greedy. Each step is a new sequence for the small decoder: the hidden state, and then one code at a time."""

    Config = NoSettings

    def __init__(self, config, context):
        self.mtp = context.model.speech.mtp
        self.codes_per_step = context.model.speech.layout.codes_per_step
        self.cache = self.mtp.decoder.new_cache(context.num_slots, self.codes_per_step)
        self.tables = torch.arange(context.num_slots, device=context.device)[:, None]

    def admit(self, slot, request):
        pass

    def __call__(self, hidden, first, slots, positions):
        self._feed(hidden, slots, position=0)
        codes = [first]
        for index, head in enumerate(self.mtp.heads):
            state = self._feed(self.mtp.embeddings[index][codes[-1]], slots, position=index + 1)
            codes.append(linear(state, head).argmax(dim=1))
        return torch.stack(codes, dim=1)

    def _feed(self, x, slots, position):
        if self.mtp.projection is not None:
            x = linear(x, self.mtp.projection)
        groups = torch.tensor([[len(slots), 1, position + 1]])
        metadata = AttentionMetadata(self.tables, slots, torch.full_like(slots, position), groups)
        return self.mtp.decoder(x, self.cache, metadata)[-1]


@attrs.define
class Utterance:
    state: CodecState  # of one slot, so it need not move when the request does
    rows: torch.Tensor  # from its first sampled step on
    num_steps: int = 0
    num_frames: int = 0  # those that have been decoded


class PlainStreamer:
    """Decodes each frame by itself, once a later step shows that it was no stop token.

    It is for a causal codec without noise, a frame a step, and prompts without a recording.
    """

    Config = NoSettings

    def __init__(self, config, context):
        self.codec, self.layout = context.model.speech.codec, context.model.speech.layout
        self.rows = context.rows
        self.utterances = {}

    def admit(self, slot, request):
        rows = self.rows[slot, request.prompt.length :]
        if request.key not in self.utterances:
            self.utterances[request.key] = Utterance(self.codec.new_state(1, 1), rows)
        self.utterances[request.key].rows = rows

    def step(self, keys):
        chunks = {}
        for key in keys:
            utterance = self.utterances[key]
            chunks[key] = AudioChunk(self._decode(utterance, utterance.num_steps), unconfirmed=0)
            utterance.num_steps += 1
        return chunks

    def flush(self, num_steps, ending):
        return {key: self._decode(self.utterances[key], n) for key, n in num_steps.items() if key in self.utterances}

    def suspend(self, key):
        self.utterances[key].rows = self.utterances[key].rows.clone()

    def release(self, key):
        self.utterances.pop(key, None)

    def _decode(self, utterance, num_frames):
        """The samples of the frames before `num_frames` that have not been decoded yet."""
        slots = torch.zeros(1, dtype=torch.int64, device=self.rows.device)
        samples = [torch.zeros(0, device=self.rows.device)]
        while (frame := utterance.num_frames) < num_frames:
            steps = utterance.rows[None, frame : frame + 1, : self.layout.codes_per_step]
            batch = CodecBatch(self.layout.gather(steps), slots, starts=slots + frame, seeds=slots)
            samples.append(self.codec.decode(batch, utterance.state)[0])
            utterance.num_frames += 1
        return torch.cat(samples)


class PlainCapture:
    """Runs every unit as it is, with no padding and no graphs."""

    Config = NoSettings

    def __init__(self, config, context):
        self.counts = CaptureCounts()
        self.warm_ups = []

    def wrap(self, unit, padding, sizes, max_rows):
        self.warm_ups.append(lambda: unit(min(sizes, default=1), *(row[None] for row in padding)))
        return unit

    def warm_up(self):
        for run in self.warm_ups:
            run()
        return 0

    def capture(self):
        pass
