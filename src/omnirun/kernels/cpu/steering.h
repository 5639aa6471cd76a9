// The sites of the fused decoder's listed layers. models/layers/steering.py defines them and their tensors.

#pragma once

#include "vectors.h"

enum Site { INPUT, ATTENTION_OUT, MLP_OUT, SITES };

// What one row undergoes at one site. Vector 0 is all zeros.
struct Edit {
  int64_t keeps, direction, offset;
};

template <class T>
struct Steering {
  int64_t width, query_width, listed;
  const T* vectors;        // [vectors, width]
  const Edit* edits;       // [rows, listed, SITES]
  const int64_t* columns;  // [layers + 1]: each layer's index among the listed ones, or -1. Null without steering.
  T* readings;             // [rows, listed, 2 * width + query_width], or null if nobody reads them

  int64_t column_of(int64_t layer) const { return columns ? columns[layer] : -1; }

  T* reading(int64_t row, int64_t column) const {
    return readings + (row * listed + column) * (2 * width + query_width);
  }

  template <class X>
  void edit(int64_t row, int64_t column, Site site, X* x) const {
    const Edit own = edits[(row * listed + column) * SITES + site];
    if (own.keeps && !own.direction && !own.offset) return;
    const T *direction = vectors + own.direction * width, *offset = vectors + own.offset * width;
    if (!own.keeps) return convert(offset, width, x);
    Floats products = {};
    if (own.direction)
      for_each_vector(width, [&](int64_t i, auto read, auto) { products += read(x + i) * read(direction + i); });
    const float along = across_lanes(products, plus);
    for_each_vector(width, [&](int64_t i, auto read, auto write) {
      write(x + i, read(x + i) - along * read(direction + i) + read(offset + i));
    });
  }

  // Edits one row of a sublayer's output, keeps it for its readers, and sets y = x + output.
  void add_output(int64_t row, int64_t column, Site site, float* output, const T* x, T* y) const {
    edit(row, column, site, output);
    if (readings) convert(output, width, reading(row, column) + (site == MLP_OUT ? width : 0));
    for_each_vector(width, [&](int64_t i, auto read, auto write) { write(y + i, read(output + i) + read(x + i)); });
  }

  void keep_queries(int64_t row, int64_t column, const T* queries) const {
    convert(queries, query_width, reading(row, column) + 2 * width);
  }
};
