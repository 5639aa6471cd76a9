// The ops that stand in for a transformers layer's own: a matrix product, which linear.py defines, and GELU.

#include "ops.h"

namespace {

std::vector<int64_t> sizes_of(const Tensor& tensor) {
  std::vector<int64_t> sizes(tensor.dim());
  for (int64_t i = 0; i < tensor.dim(); i++) sizes[i] = tensor.size(i);
  return sizes;
}

template <class T>
void multiply_rows(const Tensor& input, const Matrix& matrix, int64_t taps, int64_t dilation, const Tensor& output) {
  const int64_t inputs = matrix.inputs / taps, rows = output.numel() / matrix.outputs;
  const int64_t length = output.size(output.dim() - 2), reach = (taps - 1) * dilation;
  const T* x = data<T>(input);
  T* out = data<T>(output);
  const auto make_row = [=](int64_t row, float* to) {
    const T* from = x + (row + row / length * reach) * inputs;
    for (int64_t tap = 0; tap < taps; tap++, from += dilation * inputs, to += inputs) convert(from, inputs, to);
  };
  const auto finish = [=, outputs = matrix.outputs](int64_t row, Sums sums) { sums.write(out + row * outputs); };
  run_team([&](Worker& worker) { multiply(worker, matrix, rows, make_row, finish); });
}

Tensor linear(Tensor x, Tensor weight, int64_t format, int64_t outputs, int64_t taps, int64_t dilation) {
  STD_TORCH_CHECK(is_real_array(x) && x.dim() >= 2, "linear: the input must be contiguous rows of float32 or bfloat16");
  const Matrix matrix = matrix_of(weight, format, outputs, taps * x.size(x.dim() - 1));
  std::vector<int64_t> sizes = sizes_of(x);
  sizes.back() = outputs;
  sizes[x.dim() - 2] -= (taps - 1) * dilation;
  Tensor out = empty(sizes, dtype_of(x));
  (is_bfloat(x) ? multiply_rows<BFloat> : multiply_rows<float>)(x, matrix, taps, dilation, out);
  return out;
}

template <class T>
void gelu_values(const Tensor& input, const Tensor& output) {
  const T* from = data<T>(input);
  T* to = data<T>(output);
  const int64_t count = input.numel();
#pragma omp parallel for simd if (parallel : count > 16384)
  for (int64_t i = 0; i < count; i++) {
    const float x = widen(from[i]);
    store(to + i, times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x)));  // (1 + tanh(u)) / 2 is sigmoid(2u)
  }
}

// GELU's approximation by tanh, which PyTorch takes several times as long for.
Tensor gelu(Tensor x) {
  STD_TORCH_CHECK(is_real_array(x) && x.dim() >= 1, "gelu: the input must be contiguous float32 or bfloat16");
  Tensor out = empty(sizes_of(x), dtype_of(x));
  (is_bfloat(x) ? gelu_values<BFloat> : gelu_values<float>)(x, out);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(omnirun, CPU, library) {
  library.impl("linear_cpu", TORCH_BOX(&linear));
  library.impl("gelu_cpu", TORCH_BOX(&gelu));
}
