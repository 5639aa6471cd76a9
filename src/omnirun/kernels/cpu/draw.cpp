// The ops on logits: grammar masks, the default sampler, the draw alone, and logprobs.
//
// A thread reads a row from memory once, and works on a copy in its cache. Top-k and top-p are both thresholds on the
// scores. Each is found by bisection instead of a sort, among the few tokens that pass a cheap lower bound on it.

#include <cfloat>
#include <numeric>
#include <tuple>

#include "ops.h"

namespace {

constexpr int64_t MIN_PARALLEL_LOGITS = 1 << 15;  // fewer are done before threads would start and join

inline uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Bit `i` of the result says whether lane `i` is at least `floor`.
inline uint32_t lanes_at_least(Floats x, float floor) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, _mm512_set1_ps(floor), _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bits<__m256>(x >= floor));
#else
  uint32_t lanes = 0;
  for (int lane = 0; lane < LANES; lane++) lanes |= uint32_t(x[lane] >= floor) << lane;
  return lanes;
#endif
}

// The highest score such that the scores at or above it weigh at least `target`. The search goes bit by bit through
// an unsigned integer that sorts in the same order as the floats.
template <class Weight>
float threshold(const float* scores, int64_t count, float target, Weight weight) {
  const auto score_at = [](uint32_t rank) { return bits<float>(rank >> 31 ? rank ^ 1u << 31 : ~rank); };
  uint32_t rank = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float trial = score_at(rank | bit);
    float mass = 0;
#pragma omp simd reduction(+ : mass)
    for (int64_t i = 0; i < count; i++) {
      const float own = weight(i);
      mass += scores[i] >= trial ? own : 0.f;
    }
    if (mass >= target) rank |= bit;
  }
  return rank ? score_at(rank) : -INFINITY;
}

float kth_largest(const float* scores, int64_t count, int64_t k) {
  return threshold(scores, count, k, [](int64_t) { return 1.f; });
}

// The tokens of one row that are still in the running, in the order of their ids. A thread has one Row at a time.
class Row {
 public:
  int64_t count;
  float* scores;
  float top;      // the best score
  bool is_sound;  // the best score is finite, and no score is NaN

  template <class T>
  Row(const T* logits, int64_t vocab) : count(vocab) {
    const int64_t room = divide_up(vocab, LANES) * LANES;
    thread_local std::vector<Floats> memory;
    if (int64_t(memory.size()) * LANES < 3 * room) memory.resize(3 * room / LANES);
    scores = reinterpret_cast<float*>(memory.data());
    weights = scores + room;
    ids = reinterpret_cast<int32_t*>(weights + room);
    rescore([=](int64_t i) { return widen(logits[i]); });
  }

  // Replaces each score with `score(i)`.
  template <class Score>
  void rescore(Score score) {
    float* const to = scores;
    float best = -INFINITY;
    int32_t has_nan = 0;
#pragma omp simd reduction(max : best) reduction(| : has_nan)
    for (int64_t i = 0; i < count; i++) {
      const float x = score(i);
      to[i] = x;
      best = x > best ? x : best;
      has_nan |= x != x;
    }
    top = best;
    is_sound = std::isfinite(best) && !has_nan;
  }

  int64_t id(int64_t i) const { return is_whole ? i : ids[i]; }

  // Drops the tokens that score below `floor`, and those that are ruled out.
  void keep_from(float floor) {
    floor = std::max(floor, -FLT_MAX);
    std::fill(scores + count, scores + divide_up(count, LANES) * LANES, -INFINITY);
    int64_t kept = 0;
    for (int64_t first = 0; first < count; first += LANES)
      for (uint32_t lanes = lanes_at_least(load_floats(scores + first), floor); lanes; lanes &= lanes - 1) {
        const int64_t i = first + __builtin_ctz(lanes);
        ids[kept] = id(i);
        scores[kept++] = scores[i];
      }
    count = kept;
    is_whole = false;
  }

  // Keeps the `k` best tokens, and any that tie with the last of them.
  void keep_top_k(int64_t k) {
    // If the row is dealt out into groups, at least `k` tokens reach the k-th largest of the groups' maxima.
    const int64_t groups = divide_up(2 * k, 4 * LANES) * 4 * LANES;
    if (4 * groups <= count) {
      float* const maxima = weights;
      std::copy_n(scores, groups, maxima);
      for (const float* next = scores + groups; next + groups <= scores + count; next += groups) {
#pragma omp simd
        for (int64_t i = 0; i < groups; i++) maxima[i] = next[i] > maxima[i] ? next[i] : maxima[i];
      }
      keep_from(kth_largest(maxima, groups, k));
    }
    if (k < count) keep_from(kth_largest(scores, count, k));
  }

  // Keeps the best tokens that together have a probability of `p`, and any that tie with the last of them.
  void keep_top_p(float p, float temperature) {
    const float total = weigh(temperature);
    // The tokens that weigh less than this make up at most half of what top-p leaves out, even all together.
    const float negligible = (1 - p) * total / (2 * count);
    keep_from(std::nextafter(top + temperature * std::log(negligible), -INFINITY));
    weigh(temperature);
    const float target = std::max(p * total, FLT_MIN);  // a tiny p has been rounded to 0, which would keep no token
    keep_from(threshold(scores, count, target, [own = weights](int64_t i) { return own[i]; }));
  }

  // Gives each token a weight in proportion to its probability, which is 1 for the best. Returns their sum.
  float weigh(float temperature) {
    const float *const from = scores, best = top;
    float *const to = weights, total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++) total += to[i] = decay((from[i] - best) / temperature);
    return total;
  }

  // The token whose weight, divided by its exponential noise, is the largest. The noise is at least the uniform number
  // that it is made from, which rules out nearly every token without a logarithm.
  int64_t race(uint64_t key) {
    constexpr int64_t BLOCK = 128;
    if (is_whole) std::iota(ids, ids + count, 0);
    int64_t winner = 0;
    float best = 0, uniform[BLOCK];
    for (int64_t first = 0; first < count; first += BLOCK) {
      const int64_t size = std::min(BLOCK, count - first);
      const int32_t* const block_ids = ids + first;  // GCC would gather from a member, one lane at a time
      const float* const block_weights = weights + first;
      int32_t has_contender = 0;
#pragma omp simd reduction(| : has_contender)
      for (int64_t i = 0; i < size; i++) {
        const float unit = (float(uint32_t(mix(key + block_ids[i]) >> 32)) + 0.5f) * 0x1p-32f;
        uniform[i] = unit < 1 ? unit : 1 - 0x1p-24f;
        has_contender |= block_weights[i] > best * uniform[i];
      }
      for (int64_t i = 0; has_contender && i < size; i++) {
        if (block_weights[i] <= best * uniform[i]) continue;
        const float rate = block_weights[i] / -std::log1p(-uniform[i]);
        if (rate > best) best = rate, winner = block_ids[i];
      }
    }
    return winner;
  }

 private:
  float* weights;
  int32_t* ids;
  bool is_whole = true;  // no token has been dropped, and `ids` is not in use
};

// `knobs` are the temperature, top-k and top-p. A row with no possible token gets token 0.
int64_t draw_one(Row& row, const float* knobs, uint64_t seed, uint64_t counter) {
  const float temperature = knobs[0], top_k = knobs[1], top_p = knobs[2];
  if (temperature == 0) {
    row.keep_from(row.top);
    return row.count ? row.id(0) : 0;
  }
  if (top_k < row.count) row.keep_top_k(top_k);
  if (top_p < 1) row.keep_top_p(top_p, temperature);
  row.weigh(temperature);
  return row.race(mix(mix(seed) + counter));
}

// Calls `work(r, values)` with each row of a tensor [rows, vocab] of float32 or bfloat16.
template <class Work>
void for_each_row(const Tensor& logits, Work work) {
  STD_TORCH_CHECK(is_real_array(logits) && logits.dim() == 2, "logits must be contiguous rows of float32 or bfloat16");
  const int64_t rows = logits.size(0), vocab = logits.size(1);
  const auto run = [&](auto* values) {
#pragma omp parallel for schedule(dynamic) if (rows > 1 && rows * vocab >= MIN_PARALLEL_LOGITS)
    for (int64_t r = 0; r < rows; r++) work(r, values + r * vocab);
  };
  is_bfloat(logits) ? run(data<BFloat>(logits)) : run(data<float>(logits));
}

// The values of a tensor, which must be a plain array of `T`.
template <class T>
T* array_of(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_contiguous() && tensor.element_size() == sizeof(T),
                  "an input of an op on logits is not contiguous, or has the wrong dtype");
  return data<T>(tensor);
}

// A row of `SamplingMetadata.scalars`.
struct Scalars {
  float repetition, frequency, presence, min_p_gap, has_bias;
};

void penalize(Row& row, const int32_t* counts, Scalars scalars) {
  if (scalars.repetition == 1 && scalars.frequency == 0 && scalars.presence == 0) return;
  row.rescore([=, scores = row.scores](int64_t i) {
    const float score = scores[i], repeated = score > 0 ? score / scalars.repetition : score * scalars.repetition;
    // The choice keeps the product from being fused with the subtraction, which would round unlike PyTorch.
    const float for_frequency = counts[i] > 1 ? scalars.frequency * (counts[i] >> 1) : 0.f;
    return (counts[i] > 0 ? repeated : score) - for_frequency - (counts[i] > 1 ? scalars.presence : 0.f);
  });
}

// Bans the last token of each phrase whose other tokens are `recent`. The phrases in use come first.
void ban_phrases(Row& row, const int32_t* phrases, int64_t num_phrases, int64_t length, const int32_t* recent) {
  constexpr int32_t ANY = -1, NEVER = -3;
  const auto matches = [](int32_t wanted, int32_t token) { return wanted == ANY || wanted == token; };
  bool has_banned = false;
  for (const int32_t* phrase = phrases; phrase < phrases + num_phrases * length && *phrase != NEVER; phrase += length)
    if (std::equal(phrase, phrase + length - 1, recent, matches)) {
      row.scores[phrase[length - 1]] -= INFINITY;
      has_banned = true;
    }
  if (has_banned) row.rescore([scores = row.scores](int64_t i) { return scores[i]; });
}

// `GumbelSampler.__call__`. The tensors from `scalars` on have a row for each slot. A rule that is off costs nothing.
Tensor sample(Tensor logits, Tensor slots, Tensor positions, int64_t draws_per_position, Tensor scalars, Tensor bias,
              Tensor counts, Tensor stops, Tensor first_stop, Tensor phrases, Tensor recent, Tensor knobs,
              Tensor seeds) {
  const int64_t rows = logits.size(0), vocab = logits.size(1), num_slots = bias.size(0);
  const int64_t num_phrases = phrases.size(1), length = phrases.size(2);
  const auto *slot_of = array_of<int64_t>(slots), *position = array_of<int64_t>(positions);
  STD_TORCH_CHECK(vocab == bias.size(1) && slots.numel() == rows && positions.numel() == rows &&
                      std::all_of(slot_of, slot_of + rows, [=](int64_t slot) { return 0 <= slot && slot < num_slots; }),
                  "sample: each row needs a logit for every token, a slot and a position");
  const auto* all_scalars = reinterpret_cast<const Scalars*>(array_of<float>(scalars));
  const auto *biases = array_of<float>(bias), *knob = array_of<float>(knobs);
  auto *all_counts = array_of<int32_t>(counts), *all_recent = array_of<int32_t>(recent);
  const auto* all_phrases = array_of<int32_t>(phrases);
  const auto* is_stop = array_of<uint8_t>(stops);
  const auto *may_stop_from = array_of<int64_t>(first_stop), *seed = array_of<int64_t>(seeds);
  Tensor tokens = empty({rows}, aoti_torch_dtype_int64());
  int64_t* out = data<int64_t>(tokens);
  for_each_row(logits, [&](int64_t r, const auto* values) {
    const int64_t slot = slot_of[r], first = slot * vocab;
    const Scalars own = all_scalars[slot];
    Row row(values, vocab);
    const float* const scores = row.scores;
    if (own.has_bias) row.rescore([=](int64_t i) { return scores[i] + biases[first + i]; });
    penalize(row, all_counts + first, own);
    if (position[r] < may_stop_from[slot])
      row.rescore([=](int64_t i) { return is_stop[first + i] ? -INFINITY : scores[i]; });
    ban_phrases(row, all_phrases + slot * num_phrases * length, num_phrases, length, all_recent + slot * (length - 1));
    if (own.min_p_gap < INFINITY)
      row.rescore([=, top = row.top](int64_t i) { return top - scores[i] > own.min_p_gap ? -INFINITY : scores[i]; });
    out[r] = row.is_sound ? draw_one(row, knob + 3 * slot, seed[slot], position[r] * draws_per_position) : -1;
  });
  for (int64_t r = 0; r < rows; r++) {  // on one thread, since padding rows share a slot
    const int64_t token = std::max<int64_t>(out[r], 0);
    all_counts[slot_of[r] * vocab + token] += 2;
    int32_t* const last = all_recent + slot_of[r] * (length - 1);
    *std::shift_left(last, last + length - 1, 1) = token;
  }
  return tokens;
}

// Sets the logits whose bits in `allowed` are clear to -inf.
void forbid(Tensor logits, Tensor allowed) {
  const int64_t vocab = logits.size(1), bytes = allowed.size(1);
  STD_TORCH_CHECK(allowed.size(0) == logits.size(0) && bytes % 4 == 0 && 8 * bytes >= vocab,
                  "forbid: each row needs a bit for every token, in whole words");
  const auto* masks = array_of<uint8_t>(allowed);
  for_each_row(logits, [&](int64_t r, auto* values) {
    std::remove_pointer_t<decltype(values)> never;
    store(&never, -INFINITY);
    for (int64_t first = 0; first < vocab; first += 32) {
      const uint32_t word = load<uint32_t>(masks + r * bytes + first / 8), size = std::min<int64_t>(32, vocab - first);
      if (word == ~0u) continue;
      auto* const block = values + first;
#pragma omp simd
      for (uint32_t i = 0; i < size; i++) block[i] = word >> i & 1 ? block[i] : never;
    }
  });
}

int64_t count_at_least(const Row& row, float floor) {
  int32_t count = 0;
  for (int64_t i = 0; i < row.count; i++) count += row.scores[i] >= floor;
  return count;
}

// Tokens that tie come in the order of their ids. Where fewer than `count` are possible, the rest are token 0 at -inf.
std::tuple<Tensor, Tensor, Tensor> top_logprobs(Tensor logits, Tensor sampled, int64_t count) {
  const int64_t rows = logits.size(0), vocab = logits.size(1);
  const auto* own = array_of<int64_t>(sampled);
  STD_TORCH_CHECK(sampled.numel() == rows && std::all_of(own, own + rows, [=](int64_t id) { return id < vocab; }),
                  "top_logprobs: each row needs a token of the vocabulary");
  Tensor all_ids = empty({rows, 1 + count}, aoti_torch_dtype_int64());
  Tensor all_values = empty({rows, 1 + count}, aoti_torch_dtype_float32());
  Tensor all_ranks = empty({rows, 1 + count}, aoti_torch_dtype_int64());
  int64_t *const first_id = data<int64_t>(all_ids), *const first_rank = data<int64_t>(all_ranks);
  float* const first_value = data<float>(all_values);
  for_each_row(logits, [&](int64_t r, const auto* from) {
    int64_t *const ids = first_id + r * (1 + count), *const ranks = first_rank + r * (1 + count);
    float* const values = first_value + r * (1 + count);
    Row row(from, vocab);
    const float* const scores = row.scores;
    const float top = row.top, log_total = row.is_sound ? std::log(row.weigh(1)) : NAN;
    row.rescore([=](int64_t i) { return scores[i] - top - log_total; });
    ids[0] = std::max<int64_t>(own[r], 0);
    values[0] = scores[ids[0]];
    ranks[0] = count_at_least(row, values[0]);
    if (!count) return;

    row.keep_top_k(count);
    row.keep_from(-INFINITY);
    std::vector<int32_t> order(row.count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [=](int32_t a, int32_t b) { return scores[a] > scores[b]; });
    for (int64_t place = 1, rank = 0; place <= count; place++) {
      const bool is_possible = place <= row.count;
      ids[place] = is_possible ? row.id(order[place - 1]) : 0;
      values[place] = is_possible ? scores[order[place - 1]] : -INFINITY;
      while (rank < row.count && scores[order[rank]] >= values[place]) rank++;
      ranks[place] = is_possible ? rank : vocab;
    }
  });
  return {all_ids, all_values, all_ranks};
}

}  // namespace

Tensor draw(Tensor scores, Tensor knobs, Tensor seeds, Tensor counters) {
  const int64_t vocab = scores.size(1);
  const auto* knob = array_of<float>(knobs);
  const auto *seed = array_of<uint64_t>(seeds), *counter = array_of<uint64_t>(counters);
  Tensor tokens = empty({scores.size(0)}, aoti_torch_dtype_int64());
  int64_t* out = data<int64_t>(tokens);
  for_each_row(scores, [&](int64_t r, const auto* values) {
    Row row(values, vocab);
    out[r] = draw_one(row, knob + 3 * r, seed[r], counter[r]);
  });
  return tokens;
}

IMPLEMENT_OP(draw_cpu, draw)
IMPLEMENT_OP(sample_cpu, sample)
IMPLEMENT_OP(forbid_cpu, forbid)
IMPLEMENT_OP(top_logprobs_cpu, top_logprobs)
