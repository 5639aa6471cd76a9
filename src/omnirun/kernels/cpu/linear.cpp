// The ops that stand in for a transformers layer's own: the matrix products of linear.py and experts.py, and GELU.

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

// `rows_of[e]` are the rows that expert `e` multiplies. Its panels follow those of the expert before it.
template <class T>
void multiply_by_experts(const Tensor& input, const Matrix& first, const std::vector<std::vector<int64_t>>& rows_of,
                         const Tensor& output) {
  const T* x = data<T>(input);
  T* out = data<T>(output);
  run_team([&](Worker& worker) {
    Matrix matrix = first;
    for (const std::vector<int64_t>& rows : rows_of) {
      const auto make_row = [&](int64_t r, float* to) { convert(x + rows[r] * matrix.inputs, matrix.inputs, to); };
      const auto finish = [&](int64_t r, Sums sums) { sums.write(out + rows[r] * matrix.outputs); };
      if (!rows.empty()) multiply(worker, matrix, rows.size(), make_row, finish);
      matrix.weights += matrix.panels * matrix.panel_bytes;
    }
  });
}

// `weight` is packed as one matrix, in which each expert's outputs are padded to whole panels.
Tensor experts(Tensor x, Tensor weight, int64_t format, Tensor chosen, int64_t outputs) {
  STD_TORCH_CHECK(is_real_array(x) && x.dim() == 2 && is_array(chosen, ScalarType::Long) && chosen.numel() == x.size(0),
                  "experts: the input must be contiguous rows of float32 or bfloat16, each with one expert");
  Matrix first = matrix_of(weight, format, weight.size(1) * PANEL, x.size(1));
  first.outputs = outputs;
  first.panels = divide_up(outputs, PANEL);
  std::vector<std::vector<int64_t>> rows_of(weight.size(1) / first.panels);
  for (int64_t row = 0; row < x.size(0); row++) {
    const uint64_t expert = data<int64_t>(chosen)[row];
    STD_TORCH_CHECK(expert < rows_of.size(), "experts: a row's expert is out of range");
    rows_of[expert].push_back(row);
  }
  Tensor out = empty({x.size(0), outputs}, dtype_of(x));
  (is_bfloat(x) ? multiply_by_experts<BFloat> : multiply_by_experts<float>)(x, first, rows_of, out);
  return out;
}

template <class T>
void gelu_values(const Tensor& input, const Tensor& output) {
  const T* from = data<T>(input);
  T* to = data<T>(output);
  const int64_t count = input.numel();
#pragma omp parallel for simd if (parallel : count > 16384)
  for (int64_t i = 0; i < count; i++) store(to + i, tanh_gelu(widen(from[i])));
}

// GELU's approximation by tanh, which PyTorch takes several times as long for.
Tensor gelu(Tensor x) {
  STD_TORCH_CHECK(is_real_array(x) && x.dim() >= 1, "gelu: the input must be contiguous float32 or bfloat16");
  Tensor out = empty(sizes_of(x), dtype_of(x));
  (is_bfloat(x) ? gelu_values<BFloat> : gelu_values<float>)(x, out);
  return out;
}

}  // namespace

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

IMPLEMENT_OP(linear_cpu, linear)
IMPLEMENT_OP(experts_cpu, experts)
IMPLEMENT_OP(gelu_cpu, gelu)
