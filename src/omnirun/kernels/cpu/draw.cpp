// Draws tokens. Top-k and top-p are both thresholds on the scores, found by bisection instead of a sort.

#include "ops.h"

namespace {

inline uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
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

int64_t draw_one(const float* scores, int64_t count, float temperature, float top_k, float top_p, uint64_t key) {
  const float top = largest(scores, count);
  if (temperature == 0) return (std::find(scores, scores + count, top) - scores) % count;
  float floor = top_k < count ? threshold(scores, count, top_k, [](int64_t) { return 1.f; }) : -INFINITY;
  std::vector<float> storage(count);
  float *weights = storage.data(), total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; i++) {
    const float weight = decay((scores[i] - top) / temperature);
    total += weights[i] = scores[i] >= floor ? weight : 0.f;
  }
  if (top_p < 1) floor = threshold(scores, count, top_p * total, [=](int64_t i) { return weights[i]; });
  int64_t winner = 0;
  float best = 0;
  for (int64_t i = 0; i < count; i++) {
    if (scores[i] < floor) continue;
    const float uniform = std::min((float(uint32_t(mix(key + i) >> 32)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    if (weights[i] <= best * uniform) continue;  // this token cannot win, since the noise below is at least `uniform`
    const float rate = weights[i] / -std::log1p(-uniform);
    if (rate > best) best = rate, winner = i;
  }
  return winner;
}

Tensor draw(Tensor scores, Tensor knobs, Tensor seeds, Tensor counters) {
  STD_TORCH_CHECK(scores.scalar_type() == ScalarType::Float && scores.is_contiguous() && knobs.is_contiguous() &&
                      seeds.is_contiguous() && counters.is_contiguous(),
                  "draw: the inputs must be contiguous, and the scores float32");
  const int64_t rows = scores.size(0), count = scores.size(1);
  Tensor tokens = empty({rows}, aoti_torch_dtype_int64());
  const float *score = data<float>(scores), *knob = data<float>(knobs);
  const uint64_t *seed = data<uint64_t>(seeds), *counter = data<uint64_t>(counters);
  int64_t* out = data<int64_t>(tokens);
#pragma omp parallel for if (rows > 1)
  for (int64_t r = 0; r < rows; r++)
    out[r] = draw_one(score + r * count, count, knob[3 * r], knob[3 * r + 1], knob[3 * r + 2],
                      mix(mix(seed[r]) + counter[r]));
  return tokens;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl("draw_cpu", TORCH_BOX(&draw)); }
