// What a layer's lists of numbers and tensors mean, once the codec has read them.
#pragma once

#include <array>
#include <variant>
#include <vector>

#include "backends/operand.h"

namespace tfp8::ops {

struct RoleState {
  Tensor record;  // of delayed scaling; undefined for a measured scale
  Tensor tally;   // defined only while a monitor samples
};

using ProductState = std::array<RoleState, kRoles>;

enum class WeightStore {
  Plain,     // cast on every call
  Cached,    // both layouts come from an earlier cast
  Gathered,  // the bytes came through an all-gather
  Frozen,    // only the bytes exist, and the parts give just the shape
};

struct Weights {
  std::vector<Tensor> parts;  // stacked by rows
  WeightStore store;
  Operand straight;    // unless Plain. Padded only if Cached.
  Operand transposed;  // if Cached
  Tensor hint = {};    // if Plain, perhaps the record of an earlier cast

  c10::SymInt rows() const {
    c10::SymInt total = 0;
    for (const Tensor& part : parts) total += part.sym_size(0);
    return total;
  }
  c10::SymInt cols() const { return parts.front().sym_size(1); }
};

// One linear layer's arguments, still in their wire format.
struct ProductArguments {
  at::IntArrayRef plan;
  at::TensorList weight, bias, state, weight_cast;
  Tensor main_grad = {};
};

// Which of a weight's axes is divided among the ranks. A column is an output feature.
enum class Split : int { None, Column, Row };

struct ParallelArguments {
  std::string_view group;
  int64_t size, rank;  // that the layer was built for
  Split split;
  bool sequence;  // outside the layer, each rank holds its own part of the first axis
};

struct NormArguments {
  Tensor gain, shift;
  bool centered, zero_centered;
  double eps;
  bool returned = false, passes_input = false;
};

struct ActivationArguments {
  Activation kind;
  bool gated;
};

struct AdapterArguments {
  Tensor down, up;
  double scale, dropout;
};

struct ProjectionArguments {
  ProductArguments product;
  std::vector<AdapterArguments> adapters = {};
};

// Each expert's rows, as ranges of one matrix. A range is a multiple of 16 long, and padded with
// zeros. Rows after the last range are zero too.
struct Groups {
  Tensor ends;  // int32 [experts]
  // On the host, int32 [2, experts]: the ends, and the rows that are no padding. Without it, no
  // range may be empty, and the last ends with the matrix.
  Tensor table;
};

// Which of those rows each token has. A slot is one choice of one token. Indices are int32.
struct Routing {
  Tensor positions;  // [tokens, choices]: the slot's row, or -1
  Tensor slots;      // [rows]: the row's slot; 0 for padding
  Tensor tokens;     // [rows]: the row's token; -1 for padding
  Tensor keep;       // [rows]: false for padding
  Groups groups;
};

// The routing weights, [tokens, choices], may be undefined.
struct GatherArguments {
  Tensor weights;
};

struct CombineArguments {
  Tensor weights;
};

// The projections in one list read the same input.
using StepArguments = std::variant<NormArguments, std::vector<ProjectionArguments>,
                                   ActivationArguments, GatherArguments, CombineArguments>;

}  // namespace tfp8::ops
