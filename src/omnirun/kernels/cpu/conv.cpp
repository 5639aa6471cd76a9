// A streaming causal convolution, with its activation, bias and residual. It computes what `run_conv` in
// models/layers/conv.py does. winograd.py explains the faster way for seven taps.

#include "ops.h"

namespace {

constexpr int TAPS = 7, STEPS = 4, POINTS = TAPS + STEPS - 1;  // of Winograd's F(4, 7)

// The channels of each point are padded to whole groups of any format that a codec has.
constexpr int64_t padded(int64_t channels) { return divide_up(channels, 32) * 32; }

// sin(x)^2, to about 2e-7.
inline Floats sine_squared(Floats x) {
  const Floats turns = x * 0.318309886f + ROUNDER - ROUNDER;
  // Pi comes off in three pieces, so that the first products are exact.
  const Floats r = x - turns * 3.140625f - turns * 9.67502594e-4f - turns * 1.50995799e-7f;
  const Floats s = r * r;
  const Floats series = 1.f / 120 - s * (1.f / 5040 - s * (1.f / 362880 - s * (1.f / 39916800)));
  const Floats sine = r - r * s * (1.f / 6 - s * series);
  return s > 2.5f ? Floats{} + 1 : sine * sine;  // the reduction of a huge x is not exact
}

// The input as the convolution sees it: after the activation, and with each sequence's tail before its step 0.
struct Signal {
  const float* x;  // [batch, time, channels]
  int64_t batch, time, channels;
  const float *frequency, *gain;  // of Snake, or null
  bool elu;                       // the activation is ELU instead
  float* tails;                   // [slots, tail_length, channels]
  int64_t tail_length;
  const int64_t* slots;
  const bool* continued;
  int64_t dropped;

  float* tail(int64_t sequence) const { return tails + slots[sequence] * tail_length * channels; }

  // Fetches a row that will soon be read. It counts through the whole batch, and may lie outside it.
  void expect(int64_t row) const {
    for (int64_t i = 0; i < channels; i += 64 / sizeof(float)) __builtin_prefetch(x + row * channels + i);
  }

  void read(int64_t sequence, int64_t step, float* to) const {
    if (step < dropped && !continued[sequence]) {
      std::fill_n(to, channels, 0.f);
    } else if (step < 0) {
      std::copy_n(tail(sequence) + (tail_length + step) * channels, channels, to);
    } else if (const float* from = x + (sequence * time + step) * channels; elu) {
      for_each_vector(channels, [=](int64_t i, auto read, auto write) {
        const Floats value = read(from + i);
        write(to + i, value < 0 ? decay(value) - 1 : value);
      });
    } else if (!frequency) {
      std::copy_n(from, channels, to);
    } else {
      for_each_vector(channels, [=, gain = gain, frequency = frequency](int64_t i, auto read, auto write) {
        const Floats value = read(from + i);
        write(to + i, value + read(gain + i) * sine_squared(value * read(frequency + i)));
      });
    }
  }

  // Makes the last steps the new tail. A row of the old tail is always read before it is overwritten.
  void save_tail(int64_t sequence) const {
    for (int64_t i = 0; i < tail_length; i++) read(sequence, time - tail_length + i, tail(sequence) + i * channels);
  }
};

struct Output {
  float* y;  // [batch * time, width]
  int64_t width;
  const float* bias;      // [width]
  const float* residual;  // like y, or null

  // Fetches what `write` will touch, so that it arrives while the sums are computed.
  void expect(int64_t row, int64_t panel) const {
    for (int64_t at = row * width + panel * PANEL, end = at + PANEL; at < end; at += 64 / sizeof(float)) {
      __builtin_prefetch(y + at, 1, 2);
      if (residual) __builtin_prefetch(residual + at, 0, 2);
    }
  }

  void write(int64_t row, Sums sums) const {
    const int64_t at = row * width + sums.first_output;
    for_each_vector(sums.count, [=, *this](int64_t i, auto read, auto write) {
      const Floats value = load_floats(sums.values + i) + read(bias + sums.first_output + i);
      write(y + at + i, residual ? value + read(residual + at + i) : value);
    });
  }
};

// One row of the product for each time step: its taps, side by side.
void convolve_directly(Worker& worker, const Signal& signal, const Matrix& matrix, int64_t dilation,
                       const Output& output) {
  int64_t last_row = -1;
  const float* last_taps = nullptr;
  const auto make_row = [&](int64_t row, float* to) {
    const int64_t sequence = row / signal.time, last = row % signal.time, channels = signal.channels;
    signal.expect(row + 8);
    // A row that follows on the last one shares all but one of its activated taps.
    const int64_t shared = dilation == 1 && last > 0 && row == last_row + 1 && last_taps ? signal.tail_length : 0;
    if (shared) convert(last_taps + channels, shared * channels, to);
    last_row = row;
    last_taps = to;
    to += shared * channels;
    for (int64_t step = last - signal.tail_length + shared; step <= last; step += dilation, to += channels)
      signal.read(sequence, step, to);
  };
  const auto run = [&](const RowTile& tile, int64_t panel) {
    alignas(64) Totals totals;
    for (int64_t r = 0; r < tile.rows; r++) output.expect(tile.first_row + r, panel);
    tile.multiply(panel, totals);
    for (int64_t r = 0; r < tile.rows; r++) output.write(tile.first_row + r, Sums(panel, matrix.outputs, totals[r]));
  };
  for_each_tile(worker, matrix, signal.batch * signal.time, matrix.panels, make_row, run);
}

// For a single output, which would leave most of a panel idle. `weights` are plain floats, [taps, channels].
void convolve_to_one(Worker& worker, const Signal& signal, const float* weights, const Output& output) {
  constexpr int64_t JOB_STEPS = 64;  // Their inputs stay in the L1 cache.
  const int64_t jobs = divide_up(signal.time, JOB_STEPS), channels = signal.channels, tail = signal.tail_length;
  thread_local Memory memory;
  float* const activated = memory.at_least<float>((tail + JOB_STEPS) * channels);
  worker.share(signal.batch * jobs, [&](int64_t job) {
    const int64_t sequence = job / jobs;
    const Piece steps(signal.time, jobs, job % jobs);
    for (int64_t i = 0; i < tail + steps.size; i++)
      signal.read(sequence, steps.first - tail + i, activated + i * channels);
    for (int64_t step = 0; step < steps.size; step++) {
      const float* taps = activated + step * channels;
      Floats sums = {};
      const auto add = [&](int64_t i, auto read, auto) { sums += read(taps + i) * read(weights + i); };
      for_each_vector((tail + 1) * channels, add);
      const int64_t row = sequence * signal.time + steps.first + step;
      output.y[row] = across_lanes(sums, plus) + *output.bias + (output.residual ? output.residual[row] : 0);
    }
  });
}

// One row of the product for each tile: STEPS time steps that lie `dilation` apart.
//
// No tile crosses the end of a frame. Rounding therefore cannot depend on later frames, or on where chunks are cut.
//
// The first point is zero and the last is infinity. Those between come in pairs of opposite sign, whose terms differ
// only in sign too. Both transforms use that to skip more than half of their products.
struct Winograd {
  const float (*input_transform)[POINTS], (*output_transform)[POINTS];  // of POINTS rows, and of STEPS
  int64_t dilation, frame_length;
  int64_t phase_tiles = divide_up(frame_length, STEPS * dilation);  // in a frame, for each remainder by the dilation
  int64_t frame_tiles = phase_tiles * dilation;

  // A tile's first time step, and the end of its frame. Both count through the whole batch.
  std::pair<int64_t, int64_t> locate(int64_t tile) const {
    const int64_t frame_start = tile / frame_tiles * frame_length, within = tile % frame_tiles;
    return {frame_start + within % phase_tiles * STEPS * dilation + within / phase_tiles, frame_start + frame_length};
  }

  // `steps` are POINTS rows of `channels` values, and `points` is [POINTS, channels].
  void transform_inputs(float* const* steps, int64_t channels, float* points) const {
    for (int64_t c = 0; c < channels; c += LANES) {
      Floats values[POINTS];
#pragma GCC unroll 10
      for (int step = 0; step < POINTS; step++) values[step] = load_floats(steps[step] + c);
      const auto every_other = [&](int point, int first, int last) __attribute__((always_inline)) {
        Floats sum = input_transform[point][first] * values[first];
#pragma GCC unroll 4
        for (int step = first + 2; step <= last; step += 2) sum += input_transform[point][step] * values[step];
        return sum;
      };
      store_floats(points + c, every_other(0, 0, POINTS - 2));
#pragma GCC unroll 4
      for (int point = 1; point < POINTS - 1; point += 2) {
        const Floats even = every_other(point, 2, POINTS - 2), odd = every_other(point, 1, POINTS - 3);
        store_floats(points + point * channels + c, even + odd);
        store_floats(points + (point + 1) * channels + c, even - odd);
      }
      store_floats(points + (POINTS - 1) * channels + c, every_other(POINTS - 1, 1, POINTS - 1));
    }
  }

  // Turns row `r` of the totals of all POINTS into the outputs of STEPS time steps.
  void transform_outputs(const Totals* totals, int64_t r, float (*outputs)[PANEL]) const {
    for (int i = 0; i < PANEL; i += LANES) {
      Floats sums[STEPS] = {load_floats(totals[0][r] + i)};
      sums[STEPS - 1] = load_floats(totals[POINTS - 1][r] + i);
#pragma GCC unroll 4
      for (int point = 1; point < POINTS - 1; point += 2) {
        const Floats positive = load_floats(totals[point][r] + i), negative = load_floats(totals[point + 1][r] + i);
#pragma GCC unroll 4
        for (int step = 0; step < STEPS; step++)
          sums[step] += output_transform[step][point] * (step % 2 ? positive - negative : positive + negative);
      }
      for (int step = 0; step < STEPS; step++) store_floats(outputs[step] + i, sums[step]);
    }
  }

  void convolve(Worker& worker, const Signal& signal, const Matrix& matrix, const Output& output) const {
    const int64_t channels = padded(signal.channels);
    thread_local Memory memory;
    float* const activated = memory.at_least<float>(POINTS * channels);
    std::fill_n(activated, POINTS * channels, 0.f);
    float* steps[POINTS];
    for (int step = 0; step < POINTS; step++) steps[step] = activated + step * channels;

    int64_t last_tile = -1;
    const auto make_row = [&](int64_t tile, float* to) {
      const auto [first, end] = locate(tile);
      const int64_t sequence = (end - 1) / signal.time, sequence_start = sequence * signal.time;
      // A tile that follows on the last one shares all but STEPS of its activated inputs.
      const bool follows = tile == last_tile + 1 && tile % phase_tiles;
      last_tile = tile;
      if (follows) std::rotate(steps, steps + STEPS, steps + POINTS);
      for (int step = follows ? POINTS - STEPS : 0; step < POINTS; step++) {
        const int64_t row = first - signal.tail_length + step * dilation;
        signal.expect(row + 2 * STEPS * dilation);
        if (row < end)
          signal.read(sequence, row - sequence_start, steps[step]);
        else
          std::fill_n(steps[step], signal.channels, 0.f);
      }
      transform_inputs(steps, channels, to);
    };

    const auto run = [&, groups = matrix.groups / POINTS](const RowTile& rows, int64_t panel) {
      alignas(64) Totals totals[POINTS];
      std::pair<int64_t, int64_t> places[MAX_TILE_ROWS];
      for (int64_t r = 0; r < rows.rows; r++) places[r] = locate(rows.first_row + r);
      for (int point = 0; point < POINTS; point++) {
        for (int64_t r = 0; point < STEPS && r < rows.rows; r++)
          output.expect(places[r].first + point * dilation, panel);
        rows.multiply(panel, point * groups, (point + 1) * groups, totals[point]);
      }
      for (int64_t r = 0; r < rows.rows; r++) {
        alignas(64) float outputs[STEPS][PANEL];
        transform_outputs(totals, r, outputs);
        const auto [first, end] = places[r];
        for (int64_t step = 0, row = first; step < STEPS && row < end; step++, row += dilation)
          output.write(row, Sums(panel, matrix.outputs, outputs[step]));
      }
    };
    const int64_t tiles = signal.batch * signal.time / frame_length * frame_tiles;
    for_each_tile(worker, matrix, tiles, matrix.panels, make_row, run);
  }
};

float* floats_or_null(const std::optional<Tensor>& tensor, int64_t count) {
  STD_TORCH_CHECK(!tensor || (is_array(*tensor, ScalarType::Float) && tensor->numel() == count),
                  "conv: a tensor has the wrong size, or is not contiguous float32");
  return tensor ? data<float>(*tensor) : nullptr;
}

Tensor conv(Tensor x, std::optional<Tensor> frequency, std::optional<Tensor> gain, bool elu,
            std::optional<Tensor> tails, Tensor slots, Tensor continued, int64_t dropped, Tensor weight, int64_t format,
            int64_t taps, int64_t dilation, int64_t stride, Tensor bias, std::optional<Tensor> residual,
            std::optional<Tensor> transforms, int64_t frames) {
  const int64_t batch = x.size(0), time = x.size(1), channels = x.size(2), outputs = bias.numel();
  const int64_t tail_length = (taps - 1) * dilation, num_slots = tails ? tails->size(0) : 0;
  STD_TORCH_CHECK(is_array(slots, ScalarType::Long) && slots.numel() == batch &&
                      is_array(continued, ScalarType::Bool) && continued.numel() == batch,
                  "conv: each sequence needs an int64 slot, and a bool that says whether it is continued");
  const Signal signal = {.x = floats_or_null(x, batch * time * channels),
                         .batch = batch,
                         .time = time,
                         .channels = channels,
                         .frequency = floats_or_null(frequency, channels),
                         .gain = floats_or_null(gain, channels),
                         .elu = elu,
                         .tails = floats_or_null(tails, num_slots * tail_length * channels),
                         .tail_length = tail_length,
                         .slots = data<int64_t>(slots),
                         .continued = data<bool>(continued),
                         .dropped = dropped};
  for (int64_t i = 0; i < batch && tail_length; i++)
    STD_TORCH_CHECK(0 <= signal.slots[i] && signal.slots[i] < num_slots, "conv: a slot is out of range");

  // A transposed convolution gives `stride` time steps side by side, and each gets the bias.
  std::vector<float> biases(stride * outputs);
  for (int64_t i = 0; i < stride; i++) std::copy_n(floats_or_null(bias, outputs), outputs, &biases[i * outputs]);
  Tensor y = empty({batch, time * stride, outputs}, aoti_torch_dtype_float32());
  const Output output = {data<float>(y), stride * outputs, biases.data(), floats_or_null(residual, y.numel())};

  const int64_t inputs = transforms ? POINTS * padded(channels) : taps * channels;
  const bool is_plain = weight.dim() == 2;
  STD_TORCH_CHECK(!is_plain || (output.width == 1 && dilation == 1 && !transforms),
                  "conv: a weight that is not packed must have one output, and no dilation");
  const float* plain_weights = is_plain ? floats_or_null(weight, inputs) : nullptr;
  std::optional<Matrix> matrix;
  if (!is_plain) matrix = matrix_of(weight, format, output.width, inputs);
  std::optional<Winograd> winograd;
  if (const float* both = floats_or_null(transforms, (POINTS + STEPS) * POINTS)) {
    STD_TORCH_CHECK(taps == TAPS && frames > 0 && time % frames == 0 && matrix->groups % POINTS == 0,
                    "conv: Winograd's method needs seven taps, whole frames, and whole groups for each point");
    const auto* rows = reinterpret_cast<const float (*)[POINTS]>(both);
    winograd = Winograd{rows, rows + POINTS, dilation, time / frames};
  }
  run_team([&](Worker& worker) {
    if (is_plain)
      convolve_to_one(worker, signal, plain_weights, output);
    else if (winograd)
      winograd->convolve(worker, signal, *matrix, output);
    else
      convolve_directly(worker, signal, *matrix, dilation, output);
    if (tail_length) worker.share(batch, [&](int64_t sequence) { signal.save_tail(sequence); });
  });
  return y;
}

}  // namespace

IMPLEMENT_OP(conv_cpu, conv)
