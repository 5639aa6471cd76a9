// Paged attention, as two matrix products around an online softmax.
//
// A job takes some rows of one sequence and one KV head. It goes through their context in chunks, and lays out each
// chunk's keys and values as the weights of a product. Chunks begin at fixed positions, and a key that a query cannot
// see adds exactly zero. So a row's result is the same in a prompt as in a decode step.

#include "attention.h"

#include <span>

namespace {

constexpr int64_t CHUNK = 256;       // positions
constexpr int64_t CHUNK_START = 64;  // A first chunk starts at a multiple of this, as do a float32 product's runs.
constexpr int64_t AHEAD = 16;        // the positions by which fetching leads reading
constexpr int64_t JOB_QUERIES = 192; // about so many share the work of laying out a chunk

// The positions from `first` to `end` - 1.
struct Range {
  int64_t first, end;
};

// Some rows of one sequence, and one KV head.
struct Job {
  Piece rows;
  int64_t kv_head;
};

// Where CHUNK positions of a job's sequence lie in the cache.
struct Chunk {
  int64_t offsets[CHUNK];  // -1 outside the positions that are `written`, where the cache may hold anything

  template <class T>
  Chunk(const PagedCache<T>& cache, Job job, int64_t first, Range written) {
    std::fill_n(offsets, CHUNK, -1);
    const int64_t size = cache.block_size, dim = cache.dim, end = std::min(first + CHUNK, written.end);
    for (int64_t at = std::max(first, written.first), page = at / size; at < end; page++) {
      const int64_t origin = cache.page_offset(job.rows.first, page, job.kv_head) - page * size * dim;
      for (const int64_t stop = std::min(end, (page + 1) * size); at < stop; at++)
        offsets[at - first] = origin + at * dim;
    }
  }
};

struct Memories {
  Memory keys, values, queries, softmaxes, sums, contexts, row, blanks;
};
thread_local Memories thread_memories;

// A matrix in the layout of formats.h, which is filled in vector by vector.
struct Panels {
  char* memory;
  int64_t panel_bytes, stripe_stride;

  Panels(Memory& own, int64_t panels, int64_t steps)
      : panel_bytes(steps / STRIPES * STEP_BYTES), stripe_stride(panels * panel_bytes + STEP_BYTES) {
    memory = own.at_least<char>(STRIPES * stripe_stride);
  }

  // Sets the words of LANES outputs in COUNT steps, of which the first is step `run * COUNT`.
  template <int COUNT>
  [[gnu::always_inline]] void set(uint64_t output, uint64_t run, const Words (&words)[COUNT]) const {
    char* const panel = memory + output / PANEL * panel_bytes + output % PANEL * 4;
    const int64_t stride = stripe_stride;
#pragma GCC unroll 16
    for (int i = 0; i < COUNT; i++) {
      const uint64_t stripe = (run * COUNT % STRIPES + i) % STRIPES;
      const uint64_t turn = run * COUNT / STRIPES + (run * COUNT % STRIPES + i) / STRIPES;
      std::memcpy(panel + stripe * stride + turn * STEP_BYTES, &words[i], sizeof(Words));
    }
  }

  void multiply(const Format& format, const char* inputs, int64_t rows, int64_t panel, int64_t count,
                Totals totals) const {
    const char* weights = memory + panel * panel_bytes;
    format.multiply({inputs, rows, weights, stripe_stride, 0, count / format.group, totals, Upcoming::none(inputs)});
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

  // Returns whether all the results are finite. `next` is the job that this thread is likely to run after this one.
  bool run(const T* queries, Job job, Job next, T* out) {
    const auto [rows, kv_head] = job;
    const int64_t count = rows.size * group;
    const auto offset_of = [&](int64_t query) {
      return ((rows.first + query / group) * heads + kv_head * group + query % group) * dim;
    };
    const int64_t tiles = divide_up(count, format.tile_rows), height = divide_up(count, tiles);
    const int64_t tile_bytes = format.tile_bytes(padded / format.group);
    char* prepared = memory.queries.at_least<char>(tiles * tile_bytes);
    Softmax* softmaxes = memory.softmaxes.at_least<Softmax>(count);
    float* sums = memory.sums.at_least<float>(count * padded);  // [count, padded]: the weighted values
    Range* contexts = memory.contexts.at_least<Range>(count);
    std::fill_n(sums, count * padded, 0.f);
    for (int64_t query = 0; query < count; query++) {
      convert(queries + offset_of(query), dim, row);
      char* place = prepared + query / height * tile_bytes + query % height * format.input_bytes;
      format.prepare(row, padded / format.group, place);
      softmaxes[query] = {};
      contexts[query] = context_of({rows.first + query / group, 1});
    }

    const Range all = context_of(rows);
    for (int64_t start = all.first / CHUNK_START * CHUNK_START; start < all.end; start += CHUNK - start % CHUNK) {
      const int64_t end = std::min(start + CHUNK - start % CHUNK, all.end);
      const Chunk following = end < all.end ? Chunk(cache, job, end, all) : first_chunk(next);
      lay_out(Chunk(cache, job, start, all), end - start, following);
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

  const PagedCache<T>& cache;
  const int64_t heads, window;
  const float softcap;
  const Format& format = PER_WORD == 1 ? FLOAT32 : BFLOAT16;
  const int64_t dim = cache.dim, padded = divide_up(dim, PANEL) * PANEL, group = heads / cache.kv_heads;
  Memories& memory = thread_memories;
  const Panels keys = {memory.keys, CHUNK / PANEL, padded / PER_WORD};      // an output for each position
  const Panels values = {memory.values, padded / PANEL, CHUNK / PER_WORD};  // an input for each position
  float* const row = zeroed<float>(memory.row, padded);
  T* const blanks = zeroed<T>(memory.blanks, padded * (dim == padded ? 1 : 1 + LANES));

  template <class Value>
  static Value* zeroed(Memory& memory, int64_t count) {
    return std::fill_n(memory.at_least<Value>(count), count, 0) - count;
  }

  // The positions that any of these rows sees.
  Range context_of(Piece rows) const {
    const auto [first, last] = std::ranges::minmax(std::span(cache.positions + rows.first, rows.size));
    return {window ? std::max<int64_t>(0, first + 1 - window) : 0, last + 1};
  }

  Chunk first_chunk(Job job) const {
    const Range all = context_of(job.rows);
    return Chunk(cache, job, all.first, all);
  }

  // Finds the keys or the values of LANES positions, padded with zeros.
  void locate(const T* half, const int64_t* offsets, const T* (&rows)[LANES]) const {
    for (int i = 0; i < LANES; i++) rows[i] = offsets[i] < 0 ? blanks : half + offsets[i];
    for (int i = 0; i < LANES && dim != padded; i++)
      rows[i] = std::copy_n(rows[i], dim, blanks + (1 + i) * padded) - dim;
  }

  // GCC would drop a call of a function that only prefetches.
  [[gnu::always_inline]] void fetch(const T* half, const int64_t* offsets) const {
    for (int i = 0; i < LANES && offsets[i] >= 0; i++)
      for (const T *line = half + offsets[i], *end = line + dim; line < end; line += 64 / sizeof(T))
        __builtin_prefetch(line);
  }

  // Fills `keys` and `values` with the first `size` positions of a chunk, and fetches the start of the following one.
  void lay_out(const Chunk& chunk, int64_t size, const Chunk& following) const {
    const int64_t count = divide_up(size, PANEL) * PANEL, width = padded;
    for (int64_t first = 0; first < count; first += LANES) {
      const T* rows[LANES];
      const int64_t next = first + AHEAD;
      const int64_t* ahead = next < count ? chunk.offsets + next : following.offsets + (next - count);
      fetch(cache.keys, ahead);
      locate(cache.keys, chunk.offsets + first, rows);
      for (int64_t d = 0; d < width; d += LANES * PER_WORD) {
        Words words[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) words[i] = load<Words>(rows[i] + d);
        transpose(words);
        keys.set(first, d / (LANES * PER_WORD), words);
      }

      fetch(cache.values, ahead);
      locate(cache.values, chunk.offsets + first, rows);
      for (int64_t d = 0; d < width; d += LANES) {
        Words words[LANES / PER_WORD];  // each has a value of PER_WORD positions
#pragma GCC unroll 16
        for (int i = 0; i < LANES / PER_WORD; i++) {
          words[i] = bits<Words>(load_floats(rows[(i + 1) * PER_WORD - 1] + d));
          if (PER_WORD == 2) words[i] |= bits<Words>(load_floats(rows[i * PER_WORD] + d)) >> 16;
        }
        values.set(d, first / LANES, words);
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
    for (int64_t panel = 0; panel < panels; panel++)
      keys.multiply(format, queries, count, panel, padded, scores[panel]);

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
  const int64_t jobs = spans.size() * cache.kv_heads;
  const auto job_at = [&](int64_t number) { return Job{spans[number / cache.kv_heads], number % cache.kv_heads}; };
  worker.share(jobs, [&](int64_t number) {
    const Job job = job_at(number);
    if (attender.run(queries, job, job_at(std::min(number + 1, jobs - 1)), out) || job.rows.size == 1) return;
    // Even a weight of zero passes on a NaN, so a row must not share a job with a value that it cannot see.
    for (int64_t row = job.rows.first; row < job.rows.end(); row++)
      attender.run(queries, {{row, 1}, job.kv_head}, job, out);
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

IMPLEMENT_OP(attend_cpu, attend_op)
