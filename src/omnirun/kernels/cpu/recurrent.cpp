// The short convolution and the scan of recurrent.py.
//
// Both take a sequence's rows one after another, so a row gets the same bits in a prompt, in a draft and alone.

#include "ops.h"

namespace {

constexpr int64_t NOWHERE = -1;

// A row of the route.
struct Stop {
  int64_t source, targets[2];
};

// The runs of rows that go on from each other.
std::vector<Piece> sequences_of(const Tensor& route, int64_t rows, int64_t entries) {
  STD_TORCH_CHECK(is_array(route, ScalarType::Long) && route.numel() == 3 * rows, "the route must be int64 [rows, 3]");
  std::vector<Piece> sequences;
  for (int64_t row = 0; row < rows; row++) {
    const Stop stop = data<Stop>(route)[row];
    for (const int64_t entry : {stop.source, stop.targets[0], stop.targets[1]})
      STD_TORCH_CHECK(entry >= NOWHERE && entry < entries, "an entry of the route is out of range");
    if (stop.source != NOWHERE) sequences.emplace_back(row, 0);
    STD_TORCH_CHECK(!sequences.empty(), "the first row of the route has no entry to start from");
    sequences.back().size++;
  }
  return sequences;
}

constexpr int64_t CHANNELS_PER_JOB = 512;

template <class T>
void convolve_sequences(const Tensor& input, const Tensor& weights, const Tensor& biases, bool silu,
                        const Tensor& entries, const Tensor& route, const Tensor& output) {
  const std::vector<Piece> sequences = sequences_of(route, input.size(0), entries.size(0));
  const int64_t channels = input.size(1), taps = weights.size(0), parts = divide_up(channels, CHANNELS_PER_JOB);
  const T* x = data<T>(input);
  const float *weight = data<float>(weights), *bias = data<float>(biases);
  const Stop* stops = data<Stop>(route);
  T* tails = data<T>(entries);
  float* out = data<float>(output);
  run_team([&](Worker& worker) {
    thread_local Memory memory;
    float* window = memory.at_least<float>(taps * CHANNELS_PER_JOB);  // the latest inputs, the oldest first
    worker.share(sequences.size() * parts, [&](int64_t job) {
      const Piece rows = sequences[job / parts];
      const int64_t first = job % parts * CHANNELS_PER_JOB, count = std::min(CHANNELS_PER_JOB, channels - first);
      const auto tail = [&](int64_t entry, int64_t tap) { return tails + (entry * (taps - 1) + tap) * channels + first; };
      const auto latest = [&](int64_t tap) { return window + tap * CHANNELS_PER_JOB; };

      for (int64_t tap = 0; tap < taps - 1; tap++) convert(tail(stops[rows.first].source, tap), count, latest(tap));
      for (int64_t row = rows.first; row < rows.end(); row++) {
        convert(x + row * channels + first, count, latest(taps - 1));
        for_each_vector(count, [&](int64_t i, auto read, auto write) {
          Floats sum = read(bias + first + i);
          for (int64_t tap = 0; tap < taps; tap++) {
            const Floats value = read(latest(tap) + i);
            sum += value * read(weight + tap * channels + first + i);
            if (tap) write(latest(tap - 1) + i, value);
          }
          write(out + row * channels + first + i, silu ? times_sigmoid(sum, sum) : sum);
        });
        for (const int64_t target : stops[row].targets)
          for (int64_t tap = 0; target != NOWHERE && tap < taps - 1; tap++) convert(latest(tap), count, tail(target, tap));
      }
    });
  });
}

Tensor convolve_rows(Tensor x, Tensor weight, Tensor bias, bool silu, Tensor tails, Tensor route, Tensor) {
  STD_TORCH_CHECK(is_real_array(x) && x.dim() == 2 && is_array(tails, x.scalar_type()) && tails.dim() == 3,
                  "convolve_rows: the input and the tails must be contiguous, and both float32 or both bfloat16");
  const int64_t channels = x.size(1);
  STD_TORCH_CHECK(is_array(weight, ScalarType::Float) && is_array(bias, ScalarType::Float) &&
                      weight.size(0) == tails.size(1) + 1 && weight.numel() == weight.size(0) * channels &&
                      bias.numel() == channels && tails.size(2) == channels,
                  "convolve_rows: the weight and the bias must be float32, and fit the input and the tails");
  Tensor out = empty({x.size(0), channels}, aoti_torch_dtype_float32());
  (is_bfloat(x) ? convolve_sequences<BFloat> : convolve_sequences<float>)(x, weight, bias, silu, tails, route, out);
  return out;
}

// The columns of a head's matrix do not depend on each other. So many vectors of them stay in the L1 cache.
constexpr int TILE_VECTORS = 4;

// Some columns of a matrix.
struct Columns {
  float* first;
  int64_t stride;
  float* row(int64_t index) const { return first + index * stride; }
};

// What one row gives one head.
struct Token {
  const float *query, *key, *value;
  float decay, rate;
  float* out;
};

// One row's step on WIDTH vectors of columns. `from` and `to` may be the same.
template <int WIDTH, class Read, class Write>
[[gnu::always_inline]] inline void advance(const Token token, bool delta, int64_t key_dim, const Columns from,
                                           const Columns to, Read read, Write write) {
  Floats recalled[WIDTH] = {}, update[WIDTH], out[WIDTH] = {};
  for (int64_t k = 0; delta && k < key_dim; k++)
    for (int v = 0; v < WIDTH; v++) recalled[v] += token.key[k] * read(from.row(k) + v * LANES);
  for (int v = 0; v < WIDTH; v++) update[v] = token.rate * (read(token.value + v * LANES) - token.decay * recalled[v]);
  for (int64_t k = 0; k < key_dim; k++) {
    const float key = token.key[k], query = token.query[k];
    for (int v = 0; v < WIDTH; v++) {
      const Floats state = token.decay * read(from.row(k) + v * LANES) + key * update[v];
      write(to.row(k) + v * LANES, state);
      out[v] += query * state;
    }
  }
  for (int v = 0; v < WIDTH; v++) write(token.out + v * LANES, out[v]);
}

struct Scan {
  const float *queries, *keys, *values, *log_decays, *rates;
  bool delta;
  float* matrices;
  const Stop* stops;
  float* out;
  int64_t heads, key_heads, key_dim, value_dim;

  Columns entry(int64_t index, int64_t head, int64_t column) const {
    return {matrices + (index * heads + head) * key_dim * value_dim + column, value_dim};
  }

  Token token(int64_t row, int64_t head, int64_t column) const {
    const int64_t own = row * heads + head, shared = row * key_heads + head / (heads / key_heads);
    const int64_t key = shared * key_dim, value = own * value_dim + column;
    return {queries + key, keys + key, values + value, decay(log_decays[own]), rates[own], out + value};
  }

  // A state that no entry takes stays in `spare`, so a prompt's rows do not go to memory.
  template <int WIDTH, class Read, class Write>
  void run_columns(Piece rows, int64_t head, int64_t column, float* spare, Read read, Write write) const {
    Columns from = entry(stops[rows.first].source, head, column);
    for (int64_t row = rows.first; row < rows.end(); row++) {
      const auto [target, other] = stops[row].targets;
      const Columns to = target == NOWHERE ? Columns{spare, WIDTH * LANES} : entry(target, head, column);
      advance<WIDTH>(token(row, head, column), delta, key_dim, from, to, read, write);
      for (int64_t k = 0; other != NOWHERE && k < key_dim; k++)
        for (int v = 0; v < WIDTH; v++) write(entry(other, head, column).row(k) + v * LANES, read(to.row(k) + v * LANES));
      from = to;
    }
  }

  void run_head(Piece rows, int64_t head, float* spare) const {
    // Memory is quicker to read in order than column by column.
    const float* start = entry(stops[rows.first].source, head, 0).first;
    for (int64_t i = 0; i < key_dim * value_dim; i += 64 / sizeof(float)) __builtin_prefetch(start + i, 0, 2);
    const auto read_all = [](const float* from) { return load_floats(from); };
    const auto write_all = [](float* to, Floats x) { store_floats(to, x); };
    int64_t column = 0;
    for (; column + TILE_VECTORS * LANES <= value_dim; column += TILE_VECTORS * LANES)
      run_columns<TILE_VECTORS>(rows, head, column, spare, read_all, write_all);
    for_each_vector(value_dim - column, [&](int64_t i, auto read, auto write) {
      run_columns<1>(rows, head, column + i, spare, read, write);
    });
  }
};

Tensor scan(Tensor queries, Tensor keys, Tensor values, Tensor log_decays, Tensor rates, bool delta, Tensor matrices,
            Tensor route, Tensor) {
  for (const Tensor& tensor : {queries, keys, values, log_decays, rates, matrices})
    STD_TORCH_CHECK(is_array(tensor, ScalarType::Float), "scan: the inputs must be contiguous float32");
  const int64_t rows = values.size(0), heads = matrices.size(1), key_heads = keys.size(1);
  const int64_t key_dim = matrices.size(2), value_dim = matrices.size(3);
  STD_TORCH_CHECK(heads % key_heads == 0 && keys.numel() == rows * key_heads * key_dim &&
                      queries.numel() == keys.numel() && values.numel() == rows * heads * value_dim &&
                      log_decays.numel() == rows * heads && rates.numel() == rows * heads,
                  "scan: the inputs do not fit the matrices");
  const std::vector<Piece> sequences = sequences_of(route, rows, matrices.size(0));
  Tensor out = empty({rows, heads, value_dim}, aoti_torch_dtype_float32());
  const Scan work = {data<float>(queries), data<float>(keys), data<float>(values), data<float>(log_decays),
                     data<float>(rates), delta, data<float>(matrices), data<Stop>(route), data<float>(out),
                     heads, key_heads, key_dim, value_dim};
  run_team([&](Worker& worker) {
    thread_local Memory memory;
    float* spare = memory.at_least<float>(key_dim * TILE_VECTORS * LANES);
    // Each head's sequences are neighbours, so that every thread gets its share of a long one.
    const int64_t count = sequences.size();
    worker.share(heads * count, [&](int64_t job) { work.run_head(sequences[job % count], job / count, spare); });
  });
  return out;
}

}  // namespace

IMPLEMENT_OP(convolve_rows_cpu, convolve_rows)
IMPLEMENT_OP(scan_cpu, scan)
