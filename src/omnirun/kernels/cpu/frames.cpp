// An MTP head's frame, with drafts: a 4-bit copy draws the next few codes, and one exact pass checks them.
//
// It calls the ops that `CodePredictorHead` calls, and so gives the same codes. Which passes a frame takes depends on
// those codes, so no graph can hold this loop. A batch goes on in step, from the first code that any request rejects.
//
// The talker's hidden state lies at position 0 and codebook n at n + 1, so the output at position n draws codebook n.

#include <functional>

#include "ops.h"

namespace {

using std::optional, std::vector;

// The exact head, or its copy. Both use one KV cache.
struct Head {
  Tensor addresses;        // of its decoder's weights
  vector<Tensor> outputs;  // the packed output layer for each codebook but the first
  vector<int64_t> formats;
};

// From the talker's width to the decoder's.
struct InputProjection {
  optional<Tensor> weight;
  int64_t format, outputs;
  optional<Tensor> bias;  // in float32
};

template <class T>
void read_row(const Tensor& table, int64_t row, int64_t width, T* to) {
  STD_TORCH_CHECK(is_real_array(table) && table.size(1) == width && 0 <= row && row < table.size(0),
                  "frames: a code does not fit its embeddings");
  const auto read = [&](const auto* values) {
    for (int64_t i = 0; i < width; i++) store(to + i, widen(values[row * width + i]));
  };
  is_bfloat(table) ? read(data<BFloat>(table)) : read(data<float>(table));
}

// A tensor of these sizes, whose value number i is `value(i)`.
template <class Value>
Tensor tensor_of(vector<int64_t> sizes, int32_t dtype, Value value) {
  Tensor tensor = empty(sizes, dtype);
  auto* to = data<decltype(value(0))>(tensor);
  for (int64_t i = 0, count = tensor.numel(); i < count; i++) to[i] = value(i);
  return tensor;
}

template <class Value>
Tensor integers(vector<int64_t> sizes, Value value) {
  return tensor_of(sizes, aoti_torch_dtype_int64(), value);
}

struct Frames {
  Tensor hidden;              // [batch, the talker's width]
  const int64_t* slots;       // [batch]
  vector<Tensor> embeddings;  // a table for each codebook
  InputProjection projection;
  int64_t vocab;
  std::function<Tensor(const Head& head, Tensor x, Tensor slots, Tensor positions)> run_decoder;
  std::function<Tensor(Tensor logits, int64_t book)> draw_book;
  int64_t batch = hidden.size(0), codebooks = embeddings.size();
  vector<int64_t> codes = vector<int64_t>(codebooks * batch);  // those that are known, and then the drafts

  int64_t* codes_of(int64_t book) { return codes.data() + book * batch; }

  // The decoder's input at the positions from `start` to `last`, as [positions * batch, width].
  template <class T>
  Tensor embed(int64_t start, int64_t last) {
    const int64_t width = hidden.size(1);
    Tensor x = empty({(last + 1 - start) * batch, width}, dtype_of(hidden));
    T* to = data<T>(x);
    for (int64_t position = start; position <= last; position++)
      for (int64_t request = 0; request < batch; request++, to += width) {
        if (position) read_row(embeddings[position - 1], codes_of(position - 1)[request], width, to);
        else read_row(hidden, request, width, to);
      }
    if (!projection.weight) return x;
    x = linear(x, *projection.weight, projection.format, projection.outputs, 1, 1);
    if (!projection.bias) return x;
    const float* bias = data<float>(*projection.bias);
    for (T *y = data<T>(x), *end = y + x.numel(); y < end; y += projection.outputs)
      for (int64_t i = 0; i < projection.outputs; i++) store(y + i, widen(y[i]) + bias[i]);
    return x;
  }

  // One pass, which draws the codebooks from `first` to `last`. It stops at the first whose codes are not those that
  // it was fed. Returns the codebook after the last one that it drew.
  template <class T>
  int64_t run_pass(const Head& head, int64_t first, int64_t last) {
    const int64_t start = first == 1 ? 0 : first, rows = (last + 1 - start) * batch;
    const Tensor row_slots = integers({rows}, [&](int64_t row) { return slots[row % batch]; });
    const Tensor positions = integers({rows}, [&](int64_t row) { return start + row / batch; });
    const Tensor states = run_decoder(head, embed<T>(start, last), row_slots, positions);  // [states, rows, width]
    const int64_t width = states.size(2);
    const T* normed = data<T>(states) + states.numel() - rows * width;

    for (int64_t book = first;; book++) {
      const T* own = normed + (book - start) * batch * width;
      const Tensor state = tensor_of({batch, width}, dtype_of(states), [=](int64_t i) { return own[i]; });
      const Tensor drawn = draw_book(linear(state, head.outputs[book - 1], head.formats[book - 1], vocab, 1, 1), book);
      const bool goes_on = book < last && std::equal(codes_of(book), codes_of(book + 1), data<int64_t>(drawn));
      std::copy_n(data<int64_t>(drawn), batch, codes_of(book));
      if (!goes_on) return book + 1;
    }
  }

  // Returns how many exact passes, drafts and rejected drafts it took. `guesses` overwrite the copy's codes.
  template <class T>
  std::array<int64_t, 3> complete(const Head& exact, const Head& copy, int64_t length, const int64_t* guesses) {
    int64_t passes = 0, drafts = 0, rejected = 0;
    for (int64_t known = 1; known < codebooks; passes++) {
      const int64_t last = std::min(known + length, codebooks - 1);
      for (int64_t book = known; book < last; book++, drafts++) {
        run_pass<T>(copy, book, book);
        if (guesses) std::copy_n(guesses + book * batch, batch, codes_of(book));
      }
      known = run_pass<T>(exact, known, last);
      rejected += known <= last;
    }
    return {passes, drafts, rejected};
  }
};

// Returns the codes [batch, codebooks] and the three counts. `knobs` and `seeds` are by slot, and `guesses` are
// [codebooks, batch]. The arguments from `addresses` on are a FusedStack.
std::tuple<Tensor, Tensor> complete_frames(
    Tensor hidden, Tensor first, Tensor slots, Tensor positions, int64_t length, optional<Tensor> guesses,
    vector<Tensor> embeddings, optional<Tensor> projection, int64_t projection_format, optional<Tensor> bias,
    int64_t vocab, int64_t draws_per_position, Tensor knobs, Tensor seeds, vector<Tensor> outputs,
    vector<int64_t> formats, vector<Tensor> copy_outputs, vector<int64_t> copy_formats, Tensor copy_addresses,
    Tensor keys, Tensor values, Tensor tables, Tensor addresses, Tensor final_norm, Tensor rope, int64_t heads,
    int64_t kv_heads, int64_t inner, int64_t window, double eps) {
  const int64_t batch = hidden.size(0), codebooks = embeddings.size();
  for (const Tensor& each : {first, slots, positions})
    STD_TORCH_CHECK(is_real_array(hidden) && is_array(each, ScalarType::Long) && each.numel() == batch,
                    "frames: each hidden state needs a first code, a slot and a position");
  for (const int64_t count : {outputs.size(), formats.size(), copy_outputs.size(), copy_formats.size()})
    STD_TORCH_CHECK(count == codebooks - 1, "frames: each codebook but the first needs an output layer");
  STD_TORCH_CHECK(length >= 0 && (!guesses || (is_array(*guesses, ScalarType::Long) &&
                                               guesses->numel() == codebooks * batch)),
                  "frames: the drafts do not fit the batch");
  const int64_t width = final_norm.size(final_norm.dim() - 1);
  STD_TORCH_CHECK(is_array(seeds, ScalarType::Long) && is_array(knobs, ScalarType::Float) &&
                      knobs.numel() == 3 * seeds.numel(),
                  "frames: each slot needs a seed and three settings");
  STD_TORCH_CHECK(!bias || (is_array(*bias, ScalarType::Float) && bias->numel() == width),
                  "frames: the projection's bias must be float32, and as wide as the decoder");
  const int64_t *slot = data<int64_t>(slots), *position = data<int64_t>(positions);
  for (int64_t i = 0; i < batch; i++)
    STD_TORCH_CHECK(0 <= slot[i] && slot[i] < seeds.size(0), "frames: a slot is out of range");

  const auto run_decoder = [&](const Head& head, Tensor x, Tensor row_slots, Tensor row_positions) {
    return decoder(x, head.addresses, final_norm, rope, keys, values, tables, row_slots, row_positions, heads, kv_heads,
                   inner, window, eps);
  };
  const auto knob = [&](int64_t i) { return data<float>(knobs)[3 * slot[i / 3] + i % 3]; };
  const Tensor own_knobs = tensor_of({batch, 3}, aoti_torch_dtype_float32(), knob);
  const Tensor own_seeds = integers({batch}, [&](int64_t i) { return data<int64_t>(seeds)[slot[i]]; });
  const auto draw_book = [&](Tensor logits, int64_t book) {
    const Tensor counters = integers({batch}, [&](int64_t i) { return position[i] * draws_per_position + book; });
    return draw(logits, own_knobs, own_seeds, counters);
  };
  const InputProjection input = {projection, projection_format, width, bias};
  Frames frames = {hidden, slot, embeddings, input, vocab, run_decoder, draw_book};
  std::copy_n(data<int64_t>(first), batch, frames.codes_of(0));

  const Head exact = {addresses, outputs, formats}, copy = {copy_addresses, copy_outputs, copy_formats};
  const int64_t* given = guesses ? data<int64_t>(*guesses) : nullptr;
  const auto counts = is_bfloat(hidden) ? frames.complete<BFloat>(exact, copy, length, given)
                                        : frames.complete<float>(exact, copy, length, given);
  const auto code = [&](int64_t i) { return frames.codes_of(i % codebooks)[i / codebooks]; };
  return {integers({batch, codebooks}, code), integers({3}, [&](int64_t i) { return counts[i]; })};
}

}  // namespace

IMPLEMENT_OP(complete_frames_cpu, complete_frames)
