#include "attention/tiles.h"

#include <ATen/OpMathType.h>

namespace tfp8::attention {
namespace {

// A block of queries also reads the keys that only some of them see, so a block should be short
// beside the window. Against that, the CPU's kernel slows below 192 queries, and a GPU needs work.
int64_t queries_per_tile(const Problem& problem, int64_t sequences, int64_t keys) {
  if (problem.plan.engine == Engine::CpuFlash) return 192;
  const int64_t most = problem.query.is_cpu() ? 128 : 512;
  if (problem.plan.engine == Engine::Efficient) return most;
  // Products hold about five copies of a tile's scores.
  constexpr int64_t kMostScores = 1 << 25;
  return std::clamp<int64_t>(
      kMostScores / std::max<int64_t>(1, sequences * problem.query.size(2) * keys), 32, most);
}

// Adds the tiles of some sequences that have one shape.
void cut(const Problem& problem, Range sequences, const Span& queries, const Span& keys,
         std::optional<int64_t> offset, std::vector<Tile>& tiles) {
  // Query i sees keys from i + low to i + high.
  const int64_t far = queries.length + keys.length;
  const auto reach = [&](int64_t limit) { return limit < 0 ? 2 * far : std::min(limit, 2 * far); };
  const int64_t low = offset ? *offset - reach(problem.plan.before) : -far;
  const int64_t high = offset ? *offset + reach(problem.plan.after) : far;
  const int64_t begin = std::max<int64_t>(0, -high);
  const int64_t end = std::min(queries.length, keys.length - low);
  if (begin >= end || keys.length == 0 || sequences.count == 0) return;

  const bool lengths_known =
      problem.plan.by_sequence || !(problem.query_spans.defined() || problem.key_spans.defined());
  const bool needs_no_mask = lengths_known && problem.plan.engine != Engine::Products &&
                             !problem.mask.defined() && !problem.bias.defined() &&
                             !problem.slopes.defined() && end - 1 + low <= 0;
  const bool dense = needs_no_mask && begin + high >= keys.length - 1;
  const bool causal = needs_no_mask && !dense && begin + high == 0;
  const int64_t seen = std::min(keys.length, high - low + 1);
  const int64_t step =
      dense || causal ? end - begin : queries_per_tile(problem, sequences.count, seen);
  for (int64_t first = begin; first < end; first += step) {
    const int64_t count = std::min(step, end - first);
    const int64_t first_key = std::max<int64_t>(0, first + low);
    const int64_t key_count = std::min(keys.length, first + count + high) - first_key;
    tiles.push_back({.sequences = sequences,
                     .queries = {queries.row, queries.first + first, {first, count}},
                     .keys = {keys.row, keys.first + first_key, {first_key, key_count}},
                     .offset = offset,
                     .causal = causal});
  }
}

// [sequences, 1, 1, 1]
Tensor lengths_of(const Tensor& spans, const Tensor& tensor) {
  if (spans.defined()) return spans.select(1, 2).to(at::kInt).view({-1, 1, 1, 1});
  return at::full({1, 1, 1, 1}, tensor.size(1), tensor.options().dtype(at::kInt));
}

}  // namespace

std::vector<Span> read_spans(const Tensor& spans, const Tensor& tensor) {
  std::vector<Span> all;
  if (!spans.defined()) {
    for (int64_t row = 0; row < tensor.size(0); ++row) all.push_back({row, 0, tensor.size(1)});
    return all;
  }
  const Tensor on_host = spans.cpu();
  const auto values = on_host.accessor<int64_t, 2>();
  for (int64_t i = 0; i < values.size(0); ++i) {
    const Span span{values[i][0], values[i][1], values[i][2]};
    TORCH_CHECK_VALUE(span.row >= 0 && span.row < tensor.size(0) && span.first >= 0 &&
                          span.length >= 0 && span.length <= tensor.size(1) - span.first,
                      "a sequence of ", span.length, " tokens from token ", span.first, " of row ",
                      span.row, " does not fit a tensor of shape ", tensor.sizes());
    all.push_back(span);
  }
  return all;
}

std::vector<int64_t> BlockPlan::encoded() const {
  return {before, after, bottom_right, matched, by_sequence, tokens_first, int64_t(engine)};
}

BlockPlan BlockPlan::decoded(at::IntArrayRef fields) {
  TORCH_CHECK_VALUE(fields.size() == 7 && fields[6] >= 0 && fields[6] <= int64_t(Engine::Products),
                    fields, " is not a plan of attention by blocks");
  return {fields[0],      fields[1],      fields[2] != 0,   fields[3] != 0,
          fields[4] != 0, fields[5] != 0, Engine(fields[6])};
}

Tensor Tile::part(const Tensor& tensor, const Place& place) const {
  return tensor.narrow(0, place.row, sequences.count).narrow(1, place.token, place.own.count);
}

Tensor Tile::of_scores(const Tensor& tensor) const {
  Tensor part = tensor;
  for (const auto& [dim, range] : {std::pair{0, sequences}, {2, queries.own}, {3, keys.own}}) {
    if (tensor.size(dim) != 1) part = part.narrow(dim, range.first, range.count);
  }
  return part;
}

std::vector<Tile> tiles_of(const Problem& problem) {
  const BlockPlan& plan = problem.plan;
  std::vector<Tile> tiles;
  if (!plan.by_sequence) {
    const Span queries{0, 0, problem.query.size(1)};
    const Span keys{0, 0, problem.key.size(1)};
    std::optional<int64_t> offset;
    if (!plan.bottom_right || plan.matched) {
      offset = 0;
    } else if (!problem.query_spans.defined() && !problem.key_spans.defined()) {
      offset = keys.length - queries.length;
    }
    cut(problem, {0, problem.query.size(0)}, queries, keys, offset, tiles);
    return tiles;
  }

  const std::vector<Span> queries = read_spans(problem.query_spans, problem.query);
  const std::vector<Span> keys = read_spans(problem.key_spans, problem.key);
  const auto follows = [](const std::vector<Span>& spans, int64_t i) {
    return spans[i].row == spans[i - 1].row + 1 && spans[i].first == spans[i - 1].first &&
           spans[i].length == spans[i - 1].length;
  };
  for (int64_t first = 0, end = 1; first < std::ssize(queries); first = end++) {
    while (end < std::ssize(queries) && follows(queries, end) && follows(keys, end)) ++end;
    const int64_t offset = plan.bottom_right ? keys[first].length - queries[first].length : 0;
    cut(problem, {first, end - first}, queries[first], keys[first], offset, tiles);
  }
  return tiles;
}

const TileMask& MaskMaker::operator()(const Tile& tile) {
  const Problem& problem = problem_;
  const bool by_geometry_alone =
      !tile.causal && !problem.mask.defined() && !problem.bias.defined() &&
      (!problem.slopes.defined() || problem.slopes.size(0) == 1) &&
      (problem.plan.by_sequence || !(problem.query_spans.defined() || problem.key_spans.defined()));
  std::optional<std::array<int64_t, 3>> geometry;
  if (by_geometry_alone && tile.offset) {
    geometry = {tile.queries.own.count, tile.keys.own.count,
                tile.keys.own.first - tile.queries.own.first - *tile.offset};
  }
  if (!geometry || geometry != geometry_) {
    latest_ = {};
    if (!tile.causal) latest_ = make(tile);
  }
  geometry_ = geometry;
  return latest_;
}

TileMask MaskMaker::make(const Tile& tile) const {
  const Problem& problem = problem_;
  const BlockPlan& plan = problem.plan;
  const Range queries = tile.queries.own;
  const Range keys = tile.keys.own;
  const int64_t far = problem.query.size(1) + problem.key.size(1);
  bool limits_behind = plan.before >= 0 && plan.before < far;
  bool limits_ahead = plan.after >= 0 && plan.after < far;
  if (tile.offset) {
    const int64_t corner = keys.first - queries.first - *tile.offset;
    limits_behind = limits_behind && corner - (queries.count - 1) < -plan.before;
    limits_ahead = limits_ahead && corner + keys.count - 1 > plan.after;
  }
  const bool padded =
      !plan.by_sequence && (problem.query_spans.defined() || problem.key_spans.defined());
  const at::ScalarType dtype = at::toOpMathType(problem.query.scalar_type());

  TileMask result;
  Tensor allowed;
  if (limits_behind || limits_ahead || padded || problem.slopes.defined()) {
    const auto count = [&](Range range) {
      return at::arange(range.first, range.first + range.count,
                        problem.query.options().dtype(at::kInt));
    };
    const Tensor query = count(queries).view({1, 1, -1, 1});
    const Tensor key = count(keys).view({1, 1, 1, -1});
    Tensor faced = query + tile.offset.value_or(0);
    if (padded) {
      const Tensor query_lengths = lengths_of(problem.query_spans, problem.query);
      const Tensor key_lengths = lengths_of(problem.key_spans, problem.key);
      allowed = (query < query_lengths) & (key < key_lengths);
      if (!tile.offset) faced = query + (key_lengths - query_lengths);
    }
    if (limits_behind) allowed = both(allowed, key >= faced - plan.before);
    if (limits_ahead) allowed = both(allowed, key <= faced + plan.after);
    if (problem.slopes.defined()) result.distance = (key - faced).abs_().to(dtype);
  }
  if (problem.mask.defined()) allowed = both(allowed, tile.of_scores(problem.mask).logical_not());

  if (problem.bias.defined()) result.addend = tile.of_scores(problem.bias);
  if (allowed.defined()) {
    Tensor hidden = at::full({}, -kInfinity, problem.query.options().dtype(dtype));
    // A query that may see nothing is let see everything, so that no kernel divides by zero.
    if (padded || problem.mask.defined()) {
      result.blind = allowed.any(-1, true).logical_not_();
      hidden = at::where(result.blind, 0, hidden);
    }
    result.addend = result.addend.defined() ? at::where(allowed, result.addend, hidden)
                                            : at::where(allowed, 0, hidden);
  }
  if (problem.slopes.defined()) {
    const Tensor slopes = -tile.of_scores(problem.slopes);
    result.addend = result.addend.defined() ? at::addcmul(result.addend, slopes, result.distance)
                                            : slopes * result.distance;
  }
  return result;
}

// Multiplying by an odd number permutes the odd 32-bit integers, so the draws along any row or
// column are independent and uniform. Backward can repeat them from seeds of linear size.
Tensor survivors(const Problem& problem, const Tile& tile) {
  const Tensor rows = tile.of_queries(problem.query_seeds).transpose(1, 2).contiguous();
  const Tensor columns = tile.of_keys(problem.key_seeds);
  const double threshold = std::min<double>(INT32_MIN + problem.dropout * 0x1p32, INT32_MAX);
  return (rows.unsqueeze(3) * columns.unsqueeze(1).unsqueeze(1)).gt_(int64_t(threshold));
}

}  // namespace tfp8::attention
