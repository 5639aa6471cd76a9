// All the layers of a dense decoder, in one op. It computes what `run_stack` in models/layers/decoder.py does.

#include <algorithm>
#include <numeric>

#include "attention.h"

namespace {

// These two structs are a row of the table that models/layers/fused.py makes. A vector that a layer lacks is null.
struct Projection {
  const char* weights;
  int64_t format;
  const float* bias;
};

struct Layer {
  const float *attention_norm, *qk_norm, *mlp_norm;
  Projection qkv, out, gate_up, down;
};

constexpr int64_t SKIPPED = -1, STORES_ONLY = -2;  // as in fused.py

template <class T>
float inverse_rms(const T* x, int64_t count, float eps) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += widen(x[i]) * widen(x[i]);
  return 1 / std::sqrt(sum / count + eps);
}

template <class From, class To>
void rms_norm(const From* x, const float* weight, int64_t count, float eps, To* to) {
  const float scale = inverse_rms(x, count, eps);
#pragma omp simd
  for (int64_t i = 0; i < count; i++) store(to + i, weight[i] * (widen(x[i]) * scale));
}

// One call of the op. The hidden states and the KV cache are in T, and what lies between products is mostly float32.
template <class T>
struct Forward {
  int64_t rows, width, heads, inner, window;
  float eps;
  const float* rope;     // [positions, 2, dim / 2]
  PagedCache<T> cache;   // of the first layer. In each block, a layer's heads follow those of the layer before.
  float* projected;      // [rows, outputs]: the result of `qkv`, and later of `gate_up`
  T *queries, *attended;  // [rows, heads, dim]
  const T* offsets;        // [rows, num_offsets, width]: what steering adds. It is null without steering.
  int64_t num_offsets;
  const int64_t* columns;  // [layers]: the offset that each layer's output gets, or -1

  int64_t attention_width() const { return heads * cache.dim; }
  int64_t qkv_width() const { return (heads + 2 * cache.kv_heads) * cache.dim; }

  static Matrix matrix(const Projection& projection, int64_t outputs, int64_t inputs) {
    return {projection.weights, FORMATS[projection.format], outputs, inputs};
  }
  Matrix qkv(const Layer& layer) const { return matrix(layer.qkv, qkv_width(), width); }
  Matrix out(const Layer& layer) const { return matrix(layer.out, width, attention_width()); }
  Matrix gate_up(const Layer& layer) const { return matrix(layer.gate_up, 2 * inner, width); }
  Matrix down(const Layer& layer) const { return matrix(layer.down, width, inner); }

  static void add_bias(const float* bias, Sums sums) {
    if (!bias) return;
    for (int64_t i = 0; i < sums.count; i++) sums.values[i] += bias[sums.first_output + i];
  }

  // projected = matrix * rms_norm(x) + bias
  void project(Worker& worker, const T* x, const float* norm, const Matrix& matrix, const float* bias) const {
    const auto make_row = [&](int64_t row, float* to) { rms_norm(x + row * width, norm, width, eps, to); };
    multiply(worker, matrix, rows, make_row, [&](int64_t row, Sums sums) {
      add_bias(bias, sums);
      float* to = projected + row * matrix.outputs + sums.first_output;
#pragma omp simd
      for (int64_t i = 0; i < sums.count; i++) to[i] = sums.values[i];
    });
  }

  // y = x + matrix * inputs + bias
  template <class MakeRow>
  void add_product(Worker& worker, const T* x, const Matrix& matrix, const float* bias, MakeRow inputs, T* y) const {
    multiply(worker, matrix, rows, inputs, [&](int64_t row, Sums sums) {
      add_bias(bias, sums);
      const int64_t at = row * width + sums.first_output;
#pragma omp simd
      for (int64_t i = 0; i < sums.count; i++) store(y + at + i, widen(x[at + i]) + sums.values[i]);
    });
  }

  void rotate(const float* head, int64_t position, T* to) const {
    const int64_t half = cache.dim / 2;
    const float *cos = rope + position * cache.dim, *sin = cos + half;
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
      store(to + i, head[i] * cos[i] - head[half + i] * sin[i]);
      store(to + half + i, head[half + i] * cos[i] + head[i] * sin[i]);
    }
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
    for (int64_t i = 0; i < dim; i++) store(kv.values + offset + i, value[i]);
  }

  void steer(Worker& worker, int64_t column, T* y) const {
    worker.share(rows, [&](int64_t row) {
      const T* offset = offsets + (row * num_offsets + column) * width;
      T* own = y + row * width;
      for (int64_t i = 0; i < width; i++) store(own + i, widen(own[i]) + widen(offset[i]));
    });
  }

  // x and y are [rows, width], and may be the same memory. Without a y, the layer only writes its keys and values.
  void run_layer(Worker& worker, const Layer& layer, int64_t number, const T* x, T* y) const {
    PagedCache<T> kv = cache;
    kv.keys += number * kv.kv_heads * kv.block_size * kv.dim;
    kv.values += number * kv.kv_heads * kv.block_size * kv.dim;

    project(worker, x, layer.attention_norm, qkv(layer), layer.qkv.bias);
    expect(worker, out(layer));
    worker.share(kv.kv_heads * rows, [&](int64_t job) { store_head(kv, layer.qk_norm, job % rows, job / rows); });
    if (!y) return;
    attend(worker, kv, queries, rows, heads, window, 0, attended);
    const auto attended_row = [&, count = attention_width()](int64_t row, float* to) {
      for (int64_t i = 0; i < count; i++) to[i] = widen(attended[row * count + i]);
    };
    add_product(worker, x, out(layer), layer.out.bias, attended_row, y);

    project(worker, y, layer.mlp_norm, gate_up(layer), layer.gate_up.bias);
    const auto gated_row = [&](int64_t row, float* to) {
      const float *gate = projected + row * 2 * inner, *up = gate + inner;
#pragma omp simd
      for (int64_t i = 0; i < inner; i++) to[i] = times_sigmoid(gate[i], gate[i]) * up[i];
    };
    add_product(worker, y, down(layer), layer.down.bias, gated_row, y);
    if (offsets && columns[number] >= 0) steer(worker, columns[number], y);
  }

  // `states` is [states, rows, width]. Layer n writes to number `places[n]` of them, and the final norm to the next.
  // A layer whose place is SKIPPED does not run, and one whose place is STORES_ONLY ends the call.
  void run(const Layer* layers, const std::vector<int64_t>& places, const float* final_norm, const T* input,
           T* states) const {
    const int64_t count = places.size();
    int64_t scratch_bytes = 0;
    for (const Layer* layer = layers; layer < layers + count; layer++)
      for (const Matrix& product : {qkv(*layer), out(*layer), gate_up(*layer), down(*layer)})
        scratch_bytes = std::max(scratch_bytes, product.scratch_bytes(rows));
    run_team(scratch_bytes, [&](Worker& worker) {
      const T* x = input;
      for (int64_t number = 0; number < count; number++) {
        if (places[number] == SKIPPED) continue;
        T* y = places[number] == STORES_ONLY ? nullptr : states + places[number] * rows * width;
        run_layer(worker, layers[number], number, x, y);
        if (!y) return;
        x = y;
      }
      T* y = states + (std::ranges::max(places) + 1) * rows * width;
      worker.share(rows, [&](int64_t row) { rms_norm(x + row * width, final_norm, width, eps, y + row * width); });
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

void check_steering(const Tensor& x, int64_t layers, const Tensor& offsets, const std::optional<Tensor>& columns) {
  STD_TORCH_CHECK(is_array(offsets, x.scalar_type()) && offsets.numel() == x.numel() * offsets.size(1) && columns &&
                      is_array(*columns, ScalarType::Long) && columns->numel() == layers,
                  "decoder: the steering does not fit the model or the input");
  for (int64_t layer = 0; layer < layers; layer++)
    STD_TORCH_CHECK(data<int64_t>(*columns)[layer] < offsets.size(1), "decoder: a steering column is out of range");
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
                       int64_t window, double eps, std::optional<Tensor> offsets, std::optional<Tensor> columns,
                       std::optional<Tensor> given_places) {
  const int64_t rows = x.size(0), width = final_norm.numel(), layers = table.size(0), dim = 2 * rope.size(2);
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
  if (offsets) check_steering(x, layers, *offsets, columns);

  const Tensor projected = empty({rows, std::max((heads + 2 * kv_heads) * dim, 2 * inner)}, aoti_torch_dtype_float32());
  const Tensor queries = empty({rows, heads, dim}, dtype_of(x)), attended = empty({rows, heads, dim}, dtype_of(x));
  const std::vector<int64_t> places = places_of(given_places, layers);
  Tensor states = empty({std::ranges::max(places) + 2, rows, width}, dtype_of(x));
  const auto run = [&]<class T>(T* result) {
    PagedCache<T> cache = paged_cache<T>(keys, values, tables, slots, positions);
    cache.kv_heads = kv_heads;
    check_rows(cache, rows, tables.size(0), rope.size(0), keys.size(0));
    Forward<T> forward = {rows,  width, heads, inner, window, float(eps), data<float>(rope),
                          cache, data<float>(projected), data<T>(queries), data<T>(attended)};
    if (offsets) {
      forward.offsets = data<T>(*offsets);
      forward.num_offsets = offsets->size(1);
      forward.columns = data<int64_t>(*columns);
    }
    forward.run(data<Layer>(table), places, data<float>(final_norm), data<T>(x), result);
  };
  is_bfloat(x) ? run(data<BFloat>(states)) : run(data<float>(states));
  return states;
}

Tensor decoder(Tensor x, Tensor table, Tensor final_norm, Tensor rope, Tensor keys, Tensor values, Tensor tables,
               Tensor slots, Tensor positions, int64_t heads, int64_t kv_heads, int64_t inner, int64_t window,
               double eps) {
  return steered_decoder(x, table, final_norm, rope, keys, values, tables, slots, positions, heads, kv_heads, inner,
                         window, eps, std::nullopt, std::nullopt, std::nullopt);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) {
  library.impl("decoder_cpu", TORCH_BOX(&decoder));
  library.impl("steered_decoder_cpu", TORCH_BOX(&steered_decoder));
}
