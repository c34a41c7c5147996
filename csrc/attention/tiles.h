// Cuts attention into tiles, each some queries with the keys that they may see, and builds each
// tile's mask.
#pragma once

#include <vector>

#include "attention/common.h"

namespace tfp8::attention {

// Which of PyTorch's kernels computes a tile.
enum class Engine { CpuFlash, Efficient, Products };

struct BlockPlan {
  int64_t before, after;  // how far a query sees; -1 is no limit
  bool bottom_right;
  bool matched;      // each sequence has as many queries as keys
  bool by_sequence;  // the host may read the spans; otherwise a tile takes every row
  bool tokens_first;
  Engine engine;

  std::vector<int64_t> encoded() const;
  static BlockPlan decoded(at::IntArrayRef fields);
};

struct Problem {
  Tensor query, key, value;
  // [sequences, 3]: row, first token and length. Undefined if each row is a whole sequence.
  Tensor query_spans, key_spans;
  // Each is undefined, or broadcasts to [sequences, heads, queries, keys].
  Tensor mask, bias, slopes;
  // For dropout: [batch, tokens, heads] and [batch, tokens], odd and random.
  Tensor query_seeds, key_seeds;
  BlockPlan plan;
  double scale, dropout;
};

struct Span {
  int64_t row, first, length;
};

// On the host. Without `spans`, each row of `tensor` is a sequence.
std::vector<Span> read_spans(const Tensor& spans, const Tensor& tensor);

struct Range {
  int64_t first, count;
};

// Where a tile's queries or keys are.
struct Place {
  int64_t row, token;  // in the tensor
  Range own;           // in their sequence
};

struct Tile {
  Range sequences;  // in neighbouring rows
  Place queries, keys;
  // Query i of a sequence faces key i + offset. Empty if only the device knows.
  std::optional<int64_t> offset;
  bool causal = false;  // the kernel's own mode hides all that must be hidden

  // Of [batch, tokens, ...].
  Tensor of_queries(const Tensor& tensor) const { return part(tensor, queries); }
  Tensor of_keys(const Tensor& tensor) const { return part(tensor, keys); }
  // Of what broadcasts to the scores.
  Tensor of_scores(const Tensor& tensor) const;

 private:
  Tensor part(const Tensor& tensor, const Place& place) const;
};

std::vector<Tile> tiles_of(const Problem& problem);

// Each broadcasts to a tile's scores, and may be undefined.
struct TileMask {
  Tensor addend;
  Tensor blind;     // queries that see nothing, and whose results must be replaced
  Tensor distance;  // for ALiBi
};

class MaskMaker {
 public:
  explicit MaskMaker(const Problem& problem) : problem_(problem) {}
  const TileMask& operator()(const Tile& tile);

 private:
  TileMask make(const Tile& tile) const;

  const Problem& problem_;
  // Tiles along a window have one mask.
  std::optional<std::array<int64_t, 3>> geometry_;
  TileMask latest_;
};

// Which of a tile's weights survive dropout, as ones and zeros.
Tensor survivors(const Problem& problem, const Tile& tile);

}  // namespace tfp8::attention
