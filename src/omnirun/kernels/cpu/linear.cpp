// Matrix products with unquantized weights. A weight is [panels, depth, PANEL] words. A word holds the weight for one
// input in float32, or for two consecutive inputs in bfloat16.

#include "panels.h"

namespace {

// The number of inputs in one running sum. Short runs keep a float32 product's rounding error as low as in BLAS.
template <class T>
constexpr int64_t RUN = sizeof(T) == 4 ? 64 : 4096;

struct Product {
  int64_t inputs, outputs, taps, dilation, stride = inputs;  // `stride` is the distance between rows of inputs
};

// On a processor without bfloat16 products, the inputs are converted to float32 once, instead of for every panel.
#if defined(__AVX512BF16__)
template <class T>
using Input = T;
#else
template <class T>
using Input = float;
#endif

template <class T>
inline Floats accumulate(Floats sum, Words weights, const Input<T>* x) {
  if constexpr (sizeof(T) == 4) {
    return sum + bits<Floats>(weights) * *x;
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(load<int32_t>(x)));
#else
    return sum + bits<Floats>(weights << 16) * x[0] + bits<Floats>(weights & 0xffff0000u) * x[1];
#endif
  }
}

template <class T, int ROWS>
void multiply_tile(const Product shape, const Input<T>* x, const uint32_t* weights, T* out, int64_t rows,
                   int64_t panel, Prefetcher prefetcher) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return multiply_tile<T, ROWS - 1>(shape, x, weights, out, rows, panel, prefetcher);
  }
  Floats totals[ROWS][VECTORS] = {};
  for (int64_t tap = 0; tap < shape.taps; tap++, x += shape.dilation * shape.stride)
    for (int64_t first = 0; first < shape.inputs; first += RUN<T>) {
      Floats sums[ROWS][VECTORS] = {};
      for (int64_t k = first, end = std::min(shape.inputs, first + RUN<T>); k < end; k += 4 / sizeof(T)) {
        prefetcher.next();
#pragma GCC unroll 16
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
          for (int v = 0; v < VECTORS; v++)
            sums[r][v] = accumulate<T>(sums[r][v], load<Words>(weights + v * LANES), x + r * shape.stride + k);
        weights += PANEL;
      }
#pragma GCC unroll 16
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) totals[r][v] += sums[r][v];
    }
  store_tile(out, shape.outputs, panel, totals, ROWS);
}

template <class T>
void copy_rows(const T* from, Input<T>* to, int64_t rows, const Product shape) {
#pragma omp parallel for if (rows * shape.inputs > 32768)
  for (int64_t r = 0; r < rows; r++)
    for (int64_t k = 0; k < shape.inputs; k++) {
      if constexpr (sizeof *to == sizeof *from)
        to[r * shape.stride + k] = from[r * shape.inputs + k];
      else
        to[r * shape.stride + k] = widen(from[r * shape.inputs + k]);
    }
}

template <class T>
void multiply(Product shape, const Tensor& input, const Tensor& weight, const Tensor& output) {
  int64_t sequences = input.dim() == 3 ? input.size(0) : 1, rows = output.size(output.dim() - 2);
  if (shape.taps == 1) rows *= std::exchange(sequences, 1);
  const int64_t length = input.size(input.dim() - 2), panel_words = weight.size(1) * PANEL;
  const Input<T>* x = data<Input<T>>(input);
  // Rows that lie a multiple of 2 KB apart would push each other out of the L1 cache.
  const bool crowded = rows > 4 && shape.inputs * sizeof *x % 2048 == 0;
  std::unique_ptr<Input<T>[]> copy;
  if (crowded || sizeof *x != sizeof(T)) {
    const int64_t count = input.numel() / shape.inputs;
    shape.stride += crowded * 64 / sizeof *x;
    copy.reset(new Input<T>[count * shape.stride]);
    copy_rows(data<T>(input), copy.get(), count, shape);
    x = copy.get();
  }
  const uint32_t* words = data<uint32_t>(weight);
  T* out = data<T>(output);
  const Tiles tiles{rows};
  for_each_tile(sequences, tiles, weight, [=](int64_t sequence, int64_t tile, int64_t panel, Prefetcher prefetcher) {
    const int64_t row = tiles.first(tile);
    multiply_tile<T, TILE_ROWS>(shape, x + (sequence * length + row) * shape.stride, words + panel * panel_words,
                                out + (sequence * rows + row) * shape.outputs, tiles.size(tile), panel, prefetcher);
  });
}

Tensor linear(Tensor x, Tensor weight, int64_t outputs, int64_t taps, int64_t dilation) {
  const Product shape = {x.size(x.dim() - 1), outputs, taps, dilation};
  STD_TORCH_CHECK(x.scalar_type() == weight.scalar_type() && x.is_contiguous() &&
                      taps * shape.inputs == weight.size(1) * weight.size(3),
                  "linear: the input does not fit the packed weight");
  const int64_t rows = x.size(x.dim() - 2) - (taps - 1) * dilation;
  Tensor out = x.dim() == 3 ? empty({x.size(0), rows, outputs}, dtype_of(x)) : empty({rows, outputs}, dtype_of(x));
  is_bfloat(x) ? multiply<BFloat>(shape, x, weight, out) : multiply<float>(shape, x, weight, out);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) { library.impl("linear_cpu", TORCH_BOX(&linear)); }
