#include "ops/codec.h"

#include <algorithm>

namespace tfp8::ops {
namespace {

enum RuleField : size_t { kFormat, kSource, kMargin, kPowerOfTwo, kRuleSize };
static_assert(kRuleSize == std::tuple_size_v<RuleFields>);

enum ProducerField : size_t {
  kKind,
  kActivation,
  kGated,
  kZeroCentered,
  kSideBySide,
  kHalf,
  kProducerSize
};
static_assert(kProducerSize == std::tuple_size_v<ProducerFields>);

enum PlanField : size_t {
  kRules = 0,                                     // one for each Role
  kGrains = kRules + size_t{kRoles} * kRuleSize,  // likewise
  kForward = kGrains + size_t{kRoles},
  kInputGrad = kForward + 1,
  kWeightGrad = kForward + 2,
  kRecording = kForward + 3,
  kOverwriteMainGrad = kForward + 4,
  kPlanSize = kForward + 5,
};

enum RoutingField : size_t { kPositions, kSlots, kTokens, kKeep, kEnds, kTable };

enum ParallelField : size_t { kSize, kRank, kSplit, kSequence, kParallelSize };

// `weight_cast` is empty, or a hint, or the first two of these, or all four.
enum WeightCastField : size_t { kBytes, kScales, kTransposedBytes, kTransposedScales };
constexpr size_t kHintSize = 1;
constexpr size_t kStoredSize = 2;
constexpr size_t kCachedSize = 4;

template <class Enum>
Enum decode_enum(int64_t code, Enum last, const char* what) {
  TORCH_CHECK_VALUE(code >= 0 && code <= static_cast<int64_t>(last), "unknown ", what, " ", code);
  return static_cast<Enum>(code);
}

Precision decode_precision(int64_t code) {
  return decode_enum(code, Precision::Dequantized, "precision");
}

// A frozen layer has no values to pass as `weight`, so it passes its bytes there too.
bool is_frozen(at::TensorList weight) {
  return std::none_of(weight.begin(), weight.end(),
                      [](const Tensor& part) { return part.is_floating_point(); });
}

enum class StepKind { Norm, Projections, Activation, Gather, Combine };

template <class T>
class Reader {
 public:
  Reader(at::ArrayRef<T> items, const char* name) : items_(items), name_(name) {}

  at::ArrayRef<T> take(int64_t count) {
    TORCH_CHECK_VALUE(count >= 0 && count <= static_cast<int64_t>(items_.size()), "the steps take ",
                      count, " more ", name_, ", but ", items_.size(), " are left");
    const at::ArrayRef<T> taken = items_.slice(0, count);
    items_ = items_.slice(count);
    return taken;
  }
  const T& next() { return take(1).front(); }
  bool empty() const { return items_.empty(); }

 private:
  at::ArrayRef<T> items_;
  const char* name_;
};

// The members of a braced list are read in order.
struct StepReader {
  Reader<int64_t> fields;
  Reader<double> numbers;
  Reader<Tensor> tensors, state;

  bool flag() { return fields.next() != 0; }

  NormArguments norm() {
    return {.gain = tensors.next(),
            .shift = flag() ? tensors.next() : Tensor(),
            .centered = flag(),
            .zero_centered = flag(),
            .eps = numbers.next(),
            .passes_input = flag()};
  }

  ProjectionArguments projection() {
    ProjectionArguments result{{.plan = fields.take(kPlanSize),
                                .weight = tensors.take(fields.next()),
                                .bias = tensors.take(fields.next()),
                                .state = state.take(fields.next()),
                                .weight_cast = tensors.take(fields.next())}};
    for (int64_t left = fields.next(); left > 0; --left) {
      result.adapters.push_back({tensors.next(), tensors.next(), numbers.next(), numbers.next()});
    }
    return result;
  }

  StepArguments step() {
    switch (decode_enum(fields.next(), StepKind::Combine, "step")) {
      case StepKind::Norm:
        return norm();
      case StepKind::Activation:
        return ActivationArguments{decode_activation(fields.next()), flag()};
      case StepKind::Gather:
        return GatherArguments{flag() ? tensors.next() : Tensor()};
      case StepKind::Combine:
        return CombineArguments{flag() ? tensors.next() : Tensor()};
      case StepKind::Projections:
        break;
    }
    std::vector<ProjectionArguments> projections;
    for (int64_t left = fields.next(); left > 0; --left) projections.push_back(projection());
    return projections;
  }
};

}  // namespace

Format decode_format(int64_t code) { return decode_enum(code, Format::E5M2, "FP8 format"); }

Grain decode_grain(int64_t code) { return decode_enum(code, Grain::Micro, "scale grain"); }

Activation decode_activation(int64_t code) {
  return decode_enum(code, Activation::Sigmoid, "activation");
}

int decode_margin(int64_t margin) {
  TORCH_CHECK_VALUE(margin >= 0 && margin <= kLargestMargin, "margin must be from 0 to ",
                    kLargestMargin, ", not ", margin);
  return static_cast<int>(margin);
}

RuleFields encode_rule(const CastSpec& spec) {
  RuleFields rule{};
  rule[kFormat] = static_cast<int64_t>(spec.format);
  rule[kSource] = static_cast<int64_t>(spec.source);
  rule[kMargin] = spec.margin;
  rule[kPowerOfTwo] = spec.power_of_two;
  return rule;
}

CastSpec decode_rule(at::IntArrayRef rule, Grain grain) {
  TORCH_CHECK_VALUE(rule.size() == kRuleSize, "rule must have ", size_t{kRuleSize},
                    " entries, not ", rule);
  return {.format = decode_format(rule[kFormat]),
          .grain = grain,
          .source = decode_enum(rule[kSource], ScaleSource::Hinted, "scale source"),
          .margin = decode_margin(rule[kMargin]),
          .power_of_two = rule[kPowerOfTwo] != 0};
}

ProducerFields encode_producer(const SourceTensors& source) {
  ProducerFields producer{};
  producer[kKind] = static_cast<int64_t>(source.producer);
  producer[kActivation] = static_cast<int64_t>(source.activation);
  producer[kGated] = source.gated;
  producer[kZeroCentered] = source.zero_centered;
  producer[kSideBySide] = source.side_by_side;
  producer[kHalf] = static_cast<int64_t>(source.half);
  return producer;
}

SourceTensors decode_producer(at::IntArrayRef fields) {
  TORCH_CHECK_VALUE(fields.size() <= kProducerSize, "producer can have ", size_t{kProducerSize},
                    " entries, not ", fields);
  ProducerFields producer{};
  std::copy(fields.begin(), fields.end(), producer.begin());
  return {.parts = {},
          .side_by_side = producer[kSideBySide] != 0,
          .producer = decode_enum(producer[kKind], Producer::Gather, "producer"),
          .activation = decode_activation(producer[kActivation]),
          .gated = producer[kGated] != 0,
          .half = decode_enum(producer[kHalf], Half::Value, "half"),
          .zero_centered = producer[kZeroCentered] != 0};
}

Plan decode_plan(at::IntArrayRef plan) {
  TORCH_CHECK_VALUE(plan.size() == kPlanSize, "plan must have ", size_t{kPlanSize},
                    " entries, not ", plan);
  const auto spec = [&](size_t role) {
    return decode_rule(plan.slice(kRules + role * kRuleSize, kRuleSize),
                       decode_grain(plan[kGrains + role]));
  };
  return {.specs = {spec(kInput), spec(kWeight), spec(kGradOutput)},
          .forward = decode_precision(plan[kForward]),
          .input_grad = decode_precision(plan[kInputGrad]),
          .weight_grad = decode_precision(plan[kWeightGrad]),
          .recording = decode_enum(plan[kRecording], Recording::Calibrating, "recording mode"),
          .overwrite_main_grad = plan[kOverwriteMainGrad] != 0};
}

// The delayed records, if the plan has any, then a monitor's tallies, if any.
bool can_share_input(at::IntArrayRef plan, at::IntArrayRef other) {
  // Of two frozen weights, one may have free scales.
  constexpr size_t kOwn = kRules + size_t{kWeight} * kRuleSize + kPowerOfTwo;
  return plan.size() == kPlanSize && other.size() == kPlanSize &&
         plan.slice(0, kOwn) == other.slice(0, kOwn) &&
         plan.slice(kOwn + 1) == other.slice(kOwn + 1);
}

ProductState decode_state(at::TensorList state, const Plan& plan) {
  const size_t records = plan.specs[kInput].source == ScaleSource::Measured ? 0 : kRoles;
  TORCH_CHECK_VALUE(state.size() == records || state.size() == records + kRoles, "state must hold ",
                    records, " records, not ", state.size());
  ProductState decoded;
  for (size_t role = 0; role < kRoles; ++role) {
    if (records > 0) decoded[role].record = state[role];
    if (state.size() > records) decoded[role].tally = state[records + role];
  }
  return decoded;
}

Weights decode_weights(at::TensorList weight, at::TensorList weight_cast, const Plan& plan) {
  TORCH_CHECK_VALUE(!weight.empty(), "weight must hold at least one matrix");
  if (weight_cast.empty()) return {weight.vec(), WeightStore::Plain, {}, {}};
  const CastSpec& spec = plan.specs[kWeight];
  if (weight_cast.size() == kHintSize) {
    TORCH_CHECK_VALUE(spec.grain == Grain::Tensor && spec.source == ScaleSource::Measured,
                      "weight_cast holds just a hint, which is for one measured scale");
    return {weight.vec(), WeightStore::Plain, {}, {}, weight_cast.front()};
  }
  if (weight_cast.size() == kCachedSize) {
    return {weight.vec(),
            WeightStore::Cached,
            {weight_cast[kBytes], weight_cast[kScales], spec},
            {weight_cast[kTransposedBytes], weight_cast[kTransposedScales], spec}};
  }
  TORCH_CHECK_VALUE(weight_cast.size() == kStoredSize, "weight_cast must hold ", kHintSize, ", ",
                    kStoredSize, " or ", kCachedSize, " tensors, not ", weight_cast.size());
  const CastSpec stored{.format = Format::E4M3,
                        .grain = spec.grain,
                        .free_scales = spec.grain != Grain::Tensor && !spec.power_of_two};
  return {weight.vec(),
          is_frozen(weight) ? WeightStore::Frozen : WeightStore::Gathered,
          {weight_cast[kBytes], weight_cast[kScales], stored},
          {}};
}

std::optional<ParallelArguments> decode_parallel(std::optional<std::string_view> group,
                                                 at::IntArrayRef fields) {
  if (!group && fields.empty()) return {};
  TORCH_CHECK_VALUE(fields.size() == kParallelSize, "parallel must have ", size_t{kParallelSize},
                    " entries, not ", fields);
  TORCH_CHECK(group.has_value(), "a layer with tp_size=", fields[kSize],
              " needs its group: pass tp_group, or call set_tensor_parallel_group");
  return ParallelArguments{*group, fields[kSize], fields[kRank],
                           decode_enum(fields[kSplit], Split::Row, "split"),
                           fields[kSequence] != 0};
}

std::vector<Tensor> encode_routing(const Routing& routing) {
  std::vector<Tensor> tensors = {routing.positions, routing.slots, routing.tokens, routing.keep,
                                 routing.groups.ends};
  if (routing.groups.table.defined()) tensors.push_back(routing.groups.table);
  return tensors;
}

Routing decode_routing(at::TensorList tensors) {
  TORCH_CHECK_VALUE(tensors.size() == kTable || tensors.size() == kTable + 1, "routing must hold ",
                    size_t{kTable}, " or ", kTable + 1, " tensors, not ", tensors.size());
  return {tensors[kPositions],
          tensors[kSlots],
          tensors[kTokens],
          tensors[kKeep],
          {tensors[kEnds], tensors.size() > kTable ? tensors[kTable] : Tensor()}};
}

std::vector<StepArguments> decode_steps(at::IntArrayRef fields, at::ArrayRef<double> numbers,
                                        at::TensorList tensors, at::TensorList state) {
  StepReader reader{
      {fields, "fields"}, {numbers, "numbers"}, {tensors, "tensors"}, {state, "state tensors"}};
  std::vector<StepArguments> steps;
  while (!reader.fields.empty()) steps.push_back(reader.step());
  TORCH_CHECK_VALUE(reader.numbers.empty() && reader.tensors.empty() && reader.state.empty(),
                    "the steps ", fields, " leave some of their arguments unread");
  return steps;
}

}  // namespace tfp8::ops
