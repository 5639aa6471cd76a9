// Paged attention, as two matrix products around an online softmax.
//
// A job takes some rows of one sequence and one KV head. It goes through their context in chunks, and lays out each
// chunk's keys and values as the weights of a product. Chunks begin at fixed positions, and a key that a query cannot
// see adds exactly zero. So a row's result is the same in a prompt as in a decode step.

#include "attention.h"

namespace {

constexpr int64_t CHUNK = 256;       // positions
constexpr int64_t CHUNK_START = 64;  // A first chunk starts at a multiple of this, as do a float32 product's runs.
constexpr int64_t JOB_QUERIES = 96;  // about so many share the work of laying out a chunk

// The positions from `first` to `end` - 1.
struct Range {
  int64_t first, end;
};

// A matrix in the layout of formats.h, which is filled in vector by vector.
struct Panels {
  char* memory;
  int64_t panel_bytes, stripe_stride;

  Panels(Memory& own, int64_t panels, int64_t steps)
      : panel_bytes(steps / STRIPES * STEP_BYTES), stripe_stride(panels * panel_bytes + STEP_BYTES) {
    memory = own.at_least<char>(STRIPES * stripe_stride);
  }

  // Sets the words of LANES outputs.
  void set(uint64_t output, uint64_t step, Words words) const {
    char* panel = memory + output / PANEL * panel_bytes + output % PANEL * 4;
    store_floats(reinterpret_cast<float*>(panel + step % STRIPES * stripe_stride + step / STRIPES * STEP_BYTES), bits<Floats>(words));
  }

  void multiply(const Format& format, const char* inputs, int64_t rows, int64_t panel, int64_t count, Totals totals) const {
    const char* weights = memory + panel * panel_bytes;
    format.multiply({inputs, rows, weights, stripe_stride, 0, count / format.group, totals, {weights, 0}});
  }
};

// The online softmax of one query, over the chunks so far.
struct Softmax {
  Floats total = {};       // of the weights, spread over the lanes
  float top = -INFINITY;   // the highest score, whose weight is one
  float correction = 1;    // what the last chunk multiplied the earlier weights by

  // Takes in a chunk's scores [count / PANEL], of which this query has row `r`, and writes their `weights` [count].
  template <class T>
  void add(Totals* scores, int64_t r, int64_t count, Range visible, float scale, float* weights) {
    Floats tops = Floats{} + top;
    for (int64_t i = 0; i < count; i += LANES) {
      Floats score = load_floats(scores[i / PANEL][r] + i % PANEL);
      if (i < visible.first || i + LANES > visible.end) {
        const Ints index = lane_numbers() + int32_t(i);
        score = (index >= int32_t(visible.first)) & (index < int32_t(visible.end)) ? score : Floats{} - INFINITY;
      }
      store_floats(weights + i, score);
      tops = greater(score, tops);
    }
    const float new_top = across_lanes(tops, greater);
    Floats sum = {};
    for (int64_t i = 0; i < count; i += LANES) {
      const Floats weight = decay<T>((load_floats(weights + i) - new_top) * scale);
      store_floats(weights + i, weight);
      sum += weight;
    }
    correction = decay((top - new_top) * scale);
    total = total * correction + sum;
    top = new_top;
  }
};

// One thread's work on the jobs of one call. A query is one head of one row.
template <class T>
class Attender {
 public:
  Attender(const PagedCache<T>& cache, int64_t heads, int64_t window, float softcap)
      : cache(cache), heads(heads), window(window), softcap(softcap) {}

  // Returns whether all the results are finite.
  bool run(const T* queries, Piece rows, int64_t kv_head, T* out) {
    const int64_t count = rows.size * group;
    const auto offset_of = [&](int64_t query) {
      return ((rows.first + query / group) * heads + kv_head * group + query % group) * dim;
    };
    const int64_t tiles = divide_up(count, format.tile_rows), height = divide_up(count, tiles);
    const int64_t tile_bytes = format.tile_bytes(padded / format.group);
    char* prepared = memories[2].at_least<char>(tiles * tile_bytes);
    Softmax* softmaxes = memories[3].at_least<Softmax>(count);
    float* sums = memories[4].at_least<float>(count * padded);  // [count, padded]: the weighted values
    Range* contexts = memories[5].at_least<Range>(count);
    Range all = {INT64_MAX, 0};
    std::fill_n(sums, count * padded, 0.f);
    for (int64_t query = 0; query < count; query++) {
      convert(queries + offset_of(query), dim, row);
      format.prepare(row, padded / format.group, prepared + query / height * tile_bytes + query % height * format.input_bytes);
      softmaxes[query] = {};
      const int64_t end = cache.positions[rows.first + query / group] + 1;
      contexts[query] = {window ? std::max<int64_t>(0, end - window) : 0, end};
      all = {std::min(all.first, contexts[query].first), std::max(all.end, end)};
    }

    for (int64_t start = all.first / CHUNK_START * CHUNK_START; start < all.end; start += CHUNK - start % CHUNK) {
      const int64_t end = std::min(start + CHUNK - start % CHUNK, all.end);
      lay_out(rows.first, kv_head, {start, end}, all);
      for (int64_t tile = 0, first = 0; tile < tiles; tile++, first += height)
        add_chunk(prepared + tile * tile_bytes, std::min(height, count - first), {start, end}, contexts + first,
                  softmaxes + first, sums + first * padded);
    }

    Floats zeros = {};  // NaN where a result is not finite
    for (int64_t query = 0; query < count; query++) {
      const float share = 1 / across_lanes(softmaxes[query].total, plus);
      for_each_vector(dim, [&, to = out + offset_of(query)](int64_t i, auto read, auto write) {
        const Floats result = read(sums + query * padded + i) * share;
        write(to + i, result);
        zeros += result * 0;
      });
    }
    return across_lanes(zeros, plus) == 0;
  }

 private:
  static constexpr int PER_WORD = 4 / sizeof(T);
  static inline thread_local Memory memories[8];

  const PagedCache<T>& cache;
  const int64_t heads, window;
  const float softcap;
  const Format& format = PER_WORD == 1 ? FLOAT32 : BFLOAT16;
  const int64_t dim = cache.dim, padded = divide_up(dim, PANEL) * PANEL, group = heads / cache.kv_heads;
  const Panels keys = {memories[0], CHUNK / PANEL, padded / PER_WORD};    // an output for each position
  const Panels values = {memories[1], padded / PANEL, CHUNK / PER_WORD};  // an input for each position
  float* const row = zeroed<float>(memories[6], padded);
  T* const blanks = zeroed<T>(memories[7], padded * (dim == padded ? 1 : 1 + 2 * PANEL));

  template <class Value>
  static Value* zeroed(Memory& memory, int64_t count) {
    return std::fill_n(memory.at_least<Value>(count), count, 0) - count;
  }

  // Fills `keys` and `values` with a chunk of a row's sequence. Outside `written`, the cache may hold anything.
  void lay_out(int64_t of_row, int64_t kv_head, Range chunk, Range written) {
    int64_t offsets[CHUNK + PANEL];  // in the cache, or -1. The last panel is the next chunk's first.
    const int64_t count = divide_up(chunk.end - chunk.first, PANEL) * PANEL, size = cache.block_size;
    std::fill_n(offsets, count + PANEL, -1);
    const int64_t end = std::min(chunk.first + count + PANEL, written.end);
    for (int64_t at = std::max(chunk.first, written.first), page = at / size; at < end; page++) {
      const int64_t origin = cache.page_offset(of_row, page, kv_head) - page * size * dim;
      for (const int64_t stop = std::min(end, (page + 1) * size); at < stop; at++)
        offsets[at - chunk.first] = origin + at * dim;
    }

    // A position's key or value, padded with zeros.
    const auto source = [&](const T* half, int64_t position, int64_t spare) -> const T* {
      if (const int64_t next = offsets[position + PANEL]; next >= 0)
        for (int64_t d = 0; d < dim; d += 64 / sizeof(T)) __builtin_prefetch(half + next + d);
      if (offsets[position] < 0) return blanks;
      if (dim == padded) return half + offsets[position];
      return std::copy_n(half + offsets[position], dim, blanks + (1 + spare) * padded) - dim;
    };
    for (int64_t first = 0; first < count; first += LANES) {
      const T* from[LANES];
      for (int i = 0; i < LANES; i++) from[i] = source(cache.keys, first + i, i);
      for (int64_t step = 0; step < padded / PER_WORD; step += LANES) {
        Words words[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) words[i] = load<Words>(from[i] + step * PER_WORD);
        transpose(words);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) keys.set(first, step + i, words[i]);
      }
      for (int64_t position = first; position < first + LANES; position += PER_WORD) {
        const T* low = source(cache.values, position, 0);
        const T* high = PER_WORD == 1 ? low : source(cache.values, position + 1, 1);
        for (int64_t d = 0; d < padded; d += LANES) {
          const Words words = bits<Words>(load_floats(high + d));
          values.set(d, position / PER_WORD, PER_WORD == 1 ? words : words | bits<Words>(load_floats(low + d)) >> 16);
        }
      }
    }
  }

  // Adds the chunk that is laid out to a tile of `count` queries.
  void add_chunk(const char* queries, int64_t count, Range chunk, const Range* contexts, Softmax* softmaxes,
                 float* sums) const {
    int64_t end = 0;
    for (int64_t r = 0; r < count; r++) end = std::max(end, std::min(contexts[r].end, chunk.end));
    if (end <= chunk.first) return;
    const int64_t panels = divide_up(end - chunk.first, PANEL), positions = panels * PANEL;

    alignas(64) Totals scores[CHUNK / PANEL];
    for (int64_t panel = 0; panel < panels; panel++) keys.multiply(format, queries, count, panel, padded, scores[panel]);

    alignas(64) float weights[CHUNK], prepared[MAX_TILE_ROWS * CHUNK];
    char* inputs = reinterpret_cast<char*>(prepared);
    const float scale = 1 / std::sqrt(float(dim));
    for (int64_t r = 0; r < count; r++) {
      for (int64_t panel = 0; softcap && panel < panels; panel++)
        for (float& score : scores[panel][r]) score = softcap * std::tanh(score * scale / softcap);
      const Range visible = {contexts[r].first - chunk.first, contexts[r].end - chunk.first};
      softmaxes[r].add<T>(scores, r, positions, visible, softcap ? 1 : scale, weights);
      format.prepare(weights, positions / format.group, inputs + r * format.input_bytes);
    }

    for (int64_t panel = 0; panel < padded / PANEL; panel++) {
      alignas(64) Totals totals;
      values.multiply(format, inputs, count, panel, positions, totals);
      for (int64_t r = 0; r < count; r++)
        for (int i = 0; i < PANEL; i += LANES) {
          float* sum = sums + r * padded + panel * PANEL + i;
          store_floats(sum, load_floats(sum) * softmaxes[r].correction + load_floats(totals[r] + i));
        }
    }
  }
};

}  // namespace

template <class T>
void attend(Worker& worker, const PagedCache<T>& cache, const T* queries, int64_t rows, int64_t heads, int64_t window,
            float softcap, T* out) {
  // Each sequence's rows are cut into spans.
  thread_local std::vector<Piece> spans;
  spans.clear();
  const int64_t span_rows = divide_up(JOB_QUERIES * cache.kv_heads, heads);
  for (int64_t row = 0; row < rows; row++) {
    if (row && cache.slots[row] == cache.slots[row - 1] && spans.back().size < span_rows)
      spans.back().size++;
    else
      spans.push_back({row, 1});
  }

  Attender<T> attender(cache, heads, window, softcap);
  worker.share(spans.size() * cache.kv_heads, [&](int64_t job) {
    const Piece span = spans[job / cache.kv_heads];
    const int64_t kv_head = job % cache.kv_heads;
    if (attender.run(queries, span, kv_head, out) || span.size == 1) return;
    // Even a weight of zero passes on a NaN, so a row must not share a job with a value that it cannot see.
    for (int64_t row = span.first; row < span.end(); row++) attender.run(queries, {row, 1}, kv_head, out);
  });
}

template void attend(Worker&, const PagedCache<float>&, const float*, int64_t, int64_t, int64_t, float, float*);
template void attend(Worker&, const PagedCache<BFloat>&, const BFloat*, int64_t, int64_t, int64_t, float, BFloat*);

namespace {

Tensor attend_op(Tensor queries, Tensor keys, Tensor values, Tensor tables, Tensor slots, Tensor positions, Tensor,
                 int64_t window, double softcap) {
  STD_TORCH_CHECK(queries.is_contiguous() && slots.is_contiguous() && positions.is_contiguous(),
                  "attend: the inputs must be contiguous");
  const int64_t rows = queries.size(0), heads = queries.size(1), dim = queries.size(2);
  Tensor out = empty({rows, heads * dim}, dtype_of(queries));
  const auto run = [&]<class T>(T* result) {
    const auto cache = paged_cache<T>(keys, values, tables, slots, positions);
    const T* own = data<T>(queries);
    run_team([&](Worker& worker) { attend(worker, cache, own, rows, heads, window, softcap, result); });
  };
  is_bfloat(queries) ? run(data<BFloat>(out)) : run(data<float>(out));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl("attend_cpu", TORCH_BOX(&attend_op)); }
