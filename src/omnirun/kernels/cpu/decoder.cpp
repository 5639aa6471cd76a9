// All the layers of a dense decoder, in one op. It computes what `run_stack` in models/layers/decoder.py does.

#include <algorithm>
#include <numeric>

#include "attention.h"
#include "steering.h"

namespace {

// These two structs are a row of the table that models/layers/fused.py makes. A vector that a layer lacks is null.
struct Projection {
  const char* weights;
  int64_t format;
  const float* bias;
};

// What follows `gate_up`, as in fused.py. Before a GELU, that is only the way up.
enum Activation : int64_t { GATE, GELU, TANH_GELU };

struct Layer {
  const float *attention_norm, *qk_norm, *mlp_norm;
  Projection qkv, out, gate_up, down;
  Activation activation;
};

constexpr int64_t SKIPPED = -1, STORES_ONLY = -2;  // as in fused.py
constexpr int64_t GATE_RUN_BYTES = 96 << 10, MOST_GATE_PANELS = 32;  // of one job, in each stripe

template <class From, class To>
void rms_norm(const From* x, const float* weight, int64_t count, float eps, To* to) {
  Floats squares = {};
  for_each_vector(count, [&](int64_t i, auto read, auto) { squares += read(x + i) * read(x + i); });
  const float scale = 1 / std::sqrt(across_lanes(squares, plus) / count + eps);
  for_each_vector(count, [&](int64_t i, auto read, auto write) {
    write(to + i, read(weight + i) * (read(x + i) * scale));
  });
}

// `weight` is followed by the bias.
template <class From, class To>
void layer_norm(const From* x, const float* weight, int64_t count, float eps, To* to) {
  Floats sums = {}, squares = {};
  for_each_vector(count, [&](int64_t i, auto read, auto) { sums += read(x + i); });
  const float mean = across_lanes(sums, plus) / count;
  for_each_vector(count, [&](int64_t i, auto read, auto) {
    const Floats centered = lane_numbers() < int32_t(count - i) ? read(x + i) - mean : Floats{};
    squares += centered * centered;
  });
  const float scale = 1 / std::sqrt(across_lanes(squares, plus) / count + eps);
  for_each_vector(count, [&](int64_t i, auto read, auto write) {
    write(to + i, read(weight + i) * ((read(x + i) - mean) * scale) + read(weight + count + i));
  });
}

// One call of the op. The hidden states and the KV cache are in T, and what lies between products is mostly float32.
template <class T>
struct Forward {
  int64_t rows, width, heads, inner, window;
  float eps;
  const float* rope;     // [positions, 2, dim / 2]
  PagedCache<T> cache;   // of the first layer. In each block, a layer's heads follow those of the layer before.
  float* projected;      // [rows, qkv_width]
  T *queries, *attended;  // [rows, heads, dim]
  T* gated;               // [rows, inner]
  float* added;           // [rows, width]: a listed layer's sublayer output, before it joins the residual stream
  Steering<T> steering;
  bool has_layer_norms;    // in the place of RMS norms

  int64_t attention_width() const { return heads * cache.dim; }
  int64_t qkv_width() const { return (heads + 2 * cache.kv_heads) * cache.dim; }

  void find_memory() {
    thread_local Memory for_projected, for_queries, for_attended, for_gated, for_added;
    projected = for_projected.at_least<float>(rows * qkv_width());
    queries = for_queries.at_least<T>(rows * attention_width());
    attended = for_attended.at_least<T>(rows * attention_width());
    gated = for_gated.at_least<T>(rows * inner);
    if (steering.columns) added = for_added.at_least<float>(rows * width);
  }

  static Matrix matrix(const Projection& projection, int64_t outputs, int64_t inputs) {
    return {projection.weights, FORMATS[projection.format], outputs, inputs};
  }
  Matrix qkv(const Layer& layer) const { return matrix(layer.qkv, qkv_width(), width); }
  Matrix out(const Layer& layer) const { return matrix(layer.out, width, attention_width()); }
  Matrix gate_up(const Layer& layer) const { return matrix(layer.gate_up, 2 * inner, width); }
  Matrix down(const Layer& layer) const { return matrix(layer.down, width, inner); }

  template <class To>
  void normalize(const T* x, const float* norm, To* to) const {
    has_layer_norms ? layer_norm(x, norm, width, eps, to) : rms_norm(x, norm, width, eps, to);
  }

  auto normed_rows(const T* x, const float* norm) const {
    return [=, this](int64_t row, float* to) { normalize(x + row * width, norm, to); };
  }

  // projected = qkv * rms_norm(x) + bias
  void project(Worker& worker, const Layer& layer, const T* x) const {
    multiply(worker, qkv(layer), rows, normed_rows(x, layer.attention_norm), [&](int64_t row, Sums sums) {
      sums.add(layer.qkv.bias);
      sums.write(projected + row * qkv_width());
    });
  }

  // gated = silu(gate) * up, which are the two halves of gate_up * rms_norm(x) + bias
  void gate(Worker& worker, const Layer& layer, const T* x) const {
    const Matrix matrix = gate_up(layer);
    const float* bias = layer.gate_up.bias;
    const int64_t panels = divide_up(inner, PANEL), jobs = count_gate_jobs(matrix, panels, worker.threads);
    const int64_t shift = inner % PANEL;  // where in a panel the second half begins
    const auto run = [&](const RowTile& tile, int64_t job) {
      const Piece own(panels, jobs, job);
      alignas(64) Totals gates[MOST_GATE_PANELS], ups, next_ups;
      for (int64_t i = 0; i < own.size; i++) tile.multiply(own.first + i, gates[i]);
      for (int64_t panel = own.first; panel < own.end(); panel++) {
        const int64_t up_panel = inner / PANEL + panel;
        tile.multiply(up_panel, ups);
        if (shift) tile.multiply(std::min(up_panel + 1, matrix.panels - 1), next_ups);
        for (int64_t r = 0; r < tile.rows; r++) {
          if (shift) std::copy_n(next_ups[r], shift, std::copy(ups[r] + shift, ups[r] + PANEL, ups[r]));
          const Sums gate(panel, inner, gates[panel - own.first][r]), up(panel, inner, ups[r]);
          gate.add(bias);
          up.add(bias ? bias + inner : nullptr);
          for (int i = 0; i < PANEL; i += LANES) {
            const Floats value = load_floats(gate.values + i);
            store_floats(up.values + i, times_sigmoid(value, value) * load_floats(up.values + i));
          }
          up.write(gated + (tile.first_row + r) * inner);
        }
      }
    };
    for_each_tile(worker, matrix, rows, panels, normed_rows(x, layer.mlp_norm), run, jobs);
  }

  // Each jump between the two halves slows the processor's prefetching. So where memory is the limit, as it is for one
  // tile of rows, a job takes many panels of gates and then their ups.
  int64_t count_gate_jobs(const Matrix& matrix, int64_t panels, int64_t threads) const {
    if (rows > matrix.format->tile_rows) return panels;
    const int64_t size = std::min(divide_up(GATE_RUN_BYTES, matrix.panel_bytes), MOST_GATE_PANELS);
    return std::min(divide_up(divide_up(panels, size), threads) * threads, panels);
  }

  // gated = gelu(gate_up * norm(x) + bias), for an MLP without a gate
  void expand(Worker& worker, const Layer& layer, const T* x) const {
    const Matrix up = matrix(layer.gate_up, inner, width);
    multiply(worker, up, rows, normed_rows(x, layer.mlp_norm), [&](int64_t row, Sums sums) {
      sums.add(layer.gate_up.bias);
      for (int i = 0; i < PANEL; i += LANES) {
        const Floats value = load_floats(sums.values + i);
        store_floats(sums.values + i, layer.activation == GELU ? erf_gelu(value) : tanh_gelu(value));
      }
      sums.write(gated + row * inner);
    });
  }

  // y = x + matrix * inputs + bias. In a listed layer, which has a `column`, what is added to x is a site.
  void add_product(Worker& worker, const T* x, const Matrix& matrix, const float* bias, const T* inputs, T* y,
                   int64_t column, Site site) const {
    const auto make_row = [&](int64_t row, float* to) { convert(inputs + row * matrix.inputs, matrix.inputs, to); };
    multiply(worker, matrix, rows, make_row, [&](int64_t row, Sums sums) {
      sums.add(bias);
      if (column >= 0) return sums.write(added + row * width);
      sums.add(x + row * width);
      sums.write(y + row * width);
    });
    if (column < 0) return;
    worker.share(rows, [&](int64_t row) {
      steering.add_output(row, column, site, added + row * width, x + row * width, y + row * width);
      if (site == ATTENTION_OUT && steering.readings)
        steering.keep_queries(row, column, queries + row * heads * cache.dim);
    });
  }

  void rotate(const float* head, int64_t position, T* to) const {
    const int64_t half = cache.dim / 2;
    const float *cos = rope + position * cache.dim, *sin = cos + half;
    for_each_vector(half, [&](int64_t i, auto read, auto write) {
      const auto first = read(head + i), second = read(head + half + i);
      write(to + i, first * read(cos + i) - second * read(sin + i));
      write(to + half + i, second * read(cos + i) + first * read(sin + i));
    });
  }

  // For one KV head of one row: norms and rotates the key and its queries, and writes the key and the value.
  void store_head(const PagedCache<T>& kv, const float* qk_norm, int64_t row, int64_t kv_head) const {
    const int64_t dim = kv.dim, position = kv.positions[row], group = heads / kv.kv_heads;
    float* qkv = projected + row * qkv_width();
    const auto norm_and_rotate = [&](int64_t head, T* to) {
      if (qk_norm) rms_norm(qkv + head * dim, qk_norm + head * dim, dim, eps, qkv + head * dim);
      rotate(qkv + head * dim, position, to);
    };
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
      norm_and_rotate(head, queries + (row * heads + head) * dim);
    const int64_t offset = kv.page_offset(row, position / kv.block_size, kv_head) + position % kv.block_size * dim;
    norm_and_rotate(heads + kv_head, kv.keys + offset);
    const float* value = qkv + (heads + kv.kv_heads + kv_head) * dim;
    convert(value, dim, kv.values + offset);
  }

  // x and y are [rows, width], and may be the same memory. Without a y, the layer only writes its keys and values.
  void run_layer(Worker& worker, const Layer& layer, int64_t number, const T* x, T* y) const {
    PagedCache<T> kv = cache;
    kv.keys += number * kv.kv_heads * kv.block_size * kv.dim;
    kv.values += number * kv.kv_heads * kv.block_size * kv.dim;

    project(worker, layer, x);
    expect(worker, out(layer), out(layer).panels);
    const int64_t row_heads = rows * kv.kv_heads, jobs = std::min(row_heads, 8 * worker.threads);
    worker.share(jobs, [&](int64_t job) {
      const Piece own(row_heads, jobs, job);
      for (int64_t i = own.first; i < own.end(); i++) store_head(kv, layer.qk_norm, i / kv.kv_heads, i % kv.kv_heads);
    });
    if (!y) return;
    attend(worker, kv, queries, rows, heads, window, 0, attended);
    const int64_t column = steering.column_of(number), next_column = steering.column_of(number + 1);
    add_product(worker, x, out(layer), layer.out.bias, attended, y, column, ATTENTION_OUT);

    layer.activation == GATE ? gate(worker, layer, y) : expand(worker, layer, y);
    add_product(worker, y, down(layer), layer.down.bias, gated, y, column, MLP_OUT);
    if (next_column >= 0)
      worker.share(rows, [&](int64_t row) { steering.edit(row, next_column, INPUT, y + row * width); });
  }

  // `states` is [states, rows, width]. Layer n writes to number `places[n]` of them, and the final norm to the next.
  // A layer whose place is SKIPPED does not run, and one whose place is STORES_ONLY ends the call.
  void run(const Layer* layers, const std::vector<int64_t>& places, const float* final_norm, const T* input,
           T* states) const {
    const int64_t count = places.size();
    run_team([&](Worker& worker) {
      const T* x = input;
      for (int64_t number = 0; number < count; number++) {
        if (places[number] == SKIPPED) continue;
        T* y = places[number] == STORES_ONLY ? nullptr : states + places[number] * rows * width;
        run_layer(worker, layers[number], number, x, y);
        if (!y) return;
        x = y;
      }
      T* y = states + (std::ranges::max(places) + 1) * rows * width;
      worker.share(rows, [&](int64_t row) { normalize(x + row * width, final_norm, y + row * width); });
    });
  }
};

template <class T>
void check_rows(const PagedCache<T>& cache, int64_t rows, int64_t slots, int64_t positions, int64_t blocks) {
  for (int64_t row = 0; row < rows; row++) {
    const int64_t slot = cache.slots[row], position = cache.positions[row];
    STD_TORCH_CHECK(0 <= slot && slot < slots && 0 <= position && position < positions,
                    "decoder: a row's slot or position is out of range");
    const int64_t offset = cache.page_offset(row, position / cache.block_size, 0);
    STD_TORCH_CHECK(0 <= offset && offset < blocks * cache.block_stride, "decoder: a row's block is out of range");
  }
}

template <class T>
Steering<T> steering_of(const Tensor& x, int64_t layers, int64_t query_width, const Tensor& vectors,
                        const Tensor& edits, const Tensor& columns, const std::optional<Tensor>& readings) {
  const int64_t rows = x.size(0), width = x.size(1), listed = edits.size(1);
  STD_TORCH_CHECK(is_array(vectors, x.scalar_type()) && vectors.size(1) == width && is_array(edits, ScalarType::Long) &&
                      edits.numel() == rows * listed * SITES * 3 && is_array(columns, ScalarType::Long) &&
                      columns.numel() == layers + 1,
                  "decoder: the steering does not fit the model or the input");
  STD_TORCH_CHECK(!readings || (is_array(*readings, x.scalar_type()) &&
                                readings->numel() == rows * listed * (2 * width + query_width)),
                  "decoder: the readings do not fit the model or the input");
  const int64_t *numbers = data<int64_t>(edits), *own_columns = data<int64_t>(columns);
  const uint64_t count = vectors.size(0);
  STD_TORCH_CHECK(std::all_of(numbers, numbers + edits.numel(), [=](uint64_t number) { return number < count; }) &&
                      *std::max_element(own_columns, own_columns + layers + 1) < listed,
                  "decoder: a steering vector or column is out of range");
  T* kept = readings ? data<T>(*readings) : nullptr;
  return {width, query_width, listed, data<T>(vectors), data<Edit>(edits), own_columns, kept};
}

// Where each layer writes its output. Unless the caller says otherwise, each has a place of its own.
std::vector<int64_t> places_of(const std::optional<Tensor>& given, int64_t layers) {
  std::vector<int64_t> places(layers);
  std::iota(places.begin(), places.end(), 0);
  if (!given) return places;
  STD_TORCH_CHECK(is_array(*given, ScalarType::Long) && given->numel() == layers, "decoder: each layer needs a place");
  std::copy_n(data<int64_t>(*given), layers, places.begin());
  STD_TORCH_CHECK(std::ranges::min(places) >= STORES_ONLY, "decoder: a layer's place is out of range");
  return places;
}

Tensor steered_decoder(Tensor x, Tensor table, Tensor final_norm, Tensor rope, Tensor keys, Tensor values,
                       Tensor tables, Tensor slots, Tensor positions, int64_t heads, int64_t kv_heads, int64_t inner,
                       int64_t window, double eps, std::optional<Tensor> given_places, std::optional<Tensor> vectors,
                       std::optional<Tensor> edits, std::optional<Tensor> columns, std::optional<Tensor> readings) {
  const int64_t rows = x.size(0), layers = table.size(0), dim = 2 * rope.size(2);
  const int64_t width = final_norm.size(final_norm.dim() - 1);
  STD_TORCH_CHECK(table.size(1) * 8 == sizeof(Layer) && is_array(final_norm, ScalarType::Float),
                  "decoder: the weights are not as fused.py lays them out");
  STD_TORCH_CHECK(is_real_array(x) && x.numel() == rows * width, "decoder: the input does not fit the model");
  for (const Tensor& half : {keys, values})
    STD_TORCH_CHECK(is_array(half, x.scalar_type()) && half.numel() == keys.numel() &&
                        half.size(1) == layers * kv_heads && half.size(3) == dim,
                    "decoder: the KV cache does not fit the model or the input");
  STD_TORCH_CHECK(is_array(tables, ScalarType::Long) && is_array(slots, ScalarType::Long) &&
                      is_array(positions, ScalarType::Long) && slots.numel() == rows && positions.numel() == rows,
                  "decoder: the tables, slots and positions must be int64, with a slot and a position for each row");

  const std::vector<int64_t> places = places_of(given_places, layers);
  Tensor states = empty({std::ranges::max(places) + 2, rows, width}, dtype_of(x));
  const auto run = [&]<class T>(T* result) {
    PagedCache<T> cache = paged_cache<T>(keys, values, tables, slots, positions);
    cache.kv_heads = kv_heads;
    check_rows(cache, rows, tables.size(0), rope.size(0), keys.size(0));
    Forward<T> forward = {rows, width, heads, inner, window, float(eps), data<float>(rope), cache};
    if (vectors)
      forward.steering = steering_of<T>(x, layers, heads * dim, *vectors, edits.value(), columns.value(), readings);
    forward.find_memory();
    forward.has_layer_norms = final_norm.dim() == 2;
    forward.run(data<Layer>(table), places, data<float>(final_norm), data<T>(x), result);
  };
  is_bfloat(x) ? run(data<BFloat>(states)) : run(data<float>(states));
  return states;
}

}  // namespace

Tensor decoder(Tensor x, Tensor table, Tensor final_norm, Tensor rope, Tensor keys, Tensor values, Tensor tables,
               Tensor slots, Tensor positions, int64_t heads, int64_t kv_heads, int64_t inner, int64_t window,
               double eps) {
  return steered_decoder(x, table, final_norm, rope, keys, values, tables, slots, positions, heads, kv_heads, inner,
                         window, eps, std::nullopt, std::nullopt, std::nullopt, std::nullopt, std::nullopt);
}

IMPLEMENT_OP(decoder_cpu, decoder)
IMPLEMENT_OP(steered_decoder_cpu, steered_decoder)
