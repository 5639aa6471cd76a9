// The most that this machine can do: read memory, and multiply with nothing to load.

#include <immintrin.h>
#include <omp.h>

#include <cstdint>

#if defined(__AVX512F__)
typedef __m512 Floats;
typedef __m512i Ints;
#else
typedef __m256 Floats;
typedef __m256i Ints;
#endif
constexpr int CHAINS = 12;

// Multiply-adds a second, on all threads.
template <class Vector, class Step>
double rate(int products_per_step, Step step) {
  const int64_t steps = 2'000'000;
  const double started = omp_get_wtime();
#pragma omp parallel
  {
    Vector sums[CHAINS] = {}, x = {};
    for (int64_t i = 0; i < steps; i++)
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        asm volatile("" : "+v"(x), "+v"(sum));
        sum = step(sum, x);
      }
  }
  return double(omp_get_max_threads()) * steps * CHAINS * products_per_step / (omp_get_wtime() - started);
}

// Each thread reads STREAMS parts of its share at once, fetching `ahead` bytes before it reads them. Every stream has
// load instructions of its own, since a processor's prefetcher follows each instruction's stride.
template <int STREAMS>
double read_rate(const char* data, int64_t size, int64_t ahead) {
  const int64_t threads = omp_get_max_threads();
  const int64_t part = size / threads / STREAMS / 4096 * 4096 - 1024;  // so that the streams differ in their cache sets
  const double started = omp_get_wtime();
#pragma omp parallel
  {
    const char* own = data + omp_get_thread_num() * STREAMS * part;
    Ints sum = {};
    for (int64_t at = 0; at < part; at += 128)
#pragma GCC unroll 8
      for (int stream = 0; stream < STREAMS; stream++)
#pragma GCC unroll 4
        for (int byte = 0; byte < 128; byte += sizeof sum) {
          const char* address = own + stream * part + at + byte;
          if (ahead && byte % 64 == 0) __builtin_prefetch(address + ahead);
          sum ^= *reinterpret_cast<const Ints*>(address);
        }
    asm volatile("" : : "v"(sum));
  }
  return threads * STREAMS * part / (omp_get_wtime() - started);
}

extern "C" {

double bytes_per_s(const char* data, int64_t size, int streams, int64_t ahead) {
  return (streams == 1 ? read_rate<1> : streams == 4 ? read_rate<4> : read_rate<8>)(data, size, ahead);
}

double float32_per_s() {
  return rate<Floats>(sizeof(Floats) / 4, [](Floats sum, Floats x) { return sum + x * x; });
}

double bfloat16_per_s() {
#if defined(__AVX512BF16__)
  return rate<Floats>(32, [](Floats sum, Floats x) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x); });
#else
  return float32_per_s();
#endif
}

double int16_per_s() {
  return rate<Ints>(sizeof(Ints) / 2, [](Ints sum, Ints x) {
#if defined(__AVX512VNNI__)
    return _mm512_dpwssd_epi32(sum, x, x);
#elif defined(__AVX512F__)
    return _mm512_add_epi32(sum, _mm512_madd_epi16(x, x));
#elif defined(__AVXVNNI__)
    return _mm256_dpwssd_avx_epi32(sum, x, x);
#else
    return _mm256_add_epi32(sum, _mm256_madd_epi16(x, x));
#endif
  });
}

double int8_per_s() {
#if defined(__AVX512VNNI__)
  return rate<Ints>(64, [](Ints sum, Ints x) { return _mm512_dpbusd_epi32(sum, x, x); });
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  return rate<Ints>(32, [](Ints sum, Ints x) { return _mm256_dpbusd_avx_epi32(sum, x, x); });
#else
  return int16_per_s();  // since the older product of bytes saturates
#endif
}
}
