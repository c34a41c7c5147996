// Scale arithmetic. `scale` multiplies before a cast, `scale_inv` after.
#pragma once

#include <cstring>

#include "core/formats.h"

namespace tfp8 {

enum class ScaleSource : int {
  Measured,  // from this tensor's amax: current scaling
  Stored,    // from the delayed state, whatever this tensor holds
  Guarded,   // from the delayed state, unless that is badly stale
  Hinted,    // as Measured, but an earlier cast's scale is tried first, which saves a pass
};

struct ScaleRule {
  Format format;
  ScaleSource source;
  int margin;  // binades of headroom
  bool power_of_two;
};

// Describes one cast, or heads one row of delayed state. `scale_inv` comes first because cuBLASLt
// wants even a scalar scale on a 16-byte boundary.
struct alignas(16) ScaleRecord {
  float scale_inv;
  float scale;
  float amax;  // of the cast; in delayed state, the maximum since the last update
  float mark;  // of a cast, 1 if the guard recast; in delayed state, the history position
};

enum ScaleField : int { kScaleInv, kScale, kAmax, kMark, kRecordSize };

// What a tensor is to a linear layer. Delayed state has one row for each role, in this order.
enum Role : int { kInput, kWeight, kGradOutput, kRoles };

// Both a scale and its inverse stay normal numbers.
constexpr float kLargestScale = 0x1p126F;
constexpr float kSmallestScale = 0x1p-126F;
constexpr int kLargestMargin = 64;

// Up to here a value would have rounded to the format's maximum or the step above it.
constexpr float kClipTolerance = 17.0F / 16.0F;

TFP8_INLINE float from_exponent(uint32_t biased) {
  const uint32_t bits = biased << 23;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TFP8_INLINE float headroom(int margin) { return from_exponent(127 + margin); }

TFP8_INLINE float clamp_scale(float scale) {
  // Copies, since device code cannot take a host constant by reference.
  return smaller(larger(scale, float{kSmallestScale}), float{kLargestScale});
}

TFP8_INLINE float scale_for(float amax, const ScaleRule& rule) {
  if (amax == 0) return 1;
  float scale = clamp_scale(format_max(rule.format) / amax / headroom(rule.margin));
  if (rule.power_of_two) {
    uint32_t bits = 0;
    memcpy(&bits, &scale, sizeof bits);
    bits &= 0xFF800000U;
    memcpy(&scale, &bits, sizeof bits);
  }
  return scale;
}

// The guard. Zeros cast alike at any scale, and a clamped scale cannot be improved on.
TFP8_INLINE bool is_stale(float stored_scale, bool has_history, float amax, const ScaleRule& rule) {
  if (amax == 0 || scale_for(amax, rule) == stored_scale) return false;
  const float landed = amax * stored_scale;
  return !has_history || landed > kClipTolerance * format_max(rule.format) ||
         landed * headroom(rule.margin) < facts_of(rule.format).lowest_useful_amax;
}

// Whether the pass that measures also writes, at the stored scale. Before its first update delayed
// state has no scale worth trying. `stored` is null for Measured.
TFP8_INLINE bool writes_at_once(const ScaleRecord* stored, const ScaleRule& rule) {
  return rule.source == ScaleSource::Guarded ? stored->mark != 0
                                             : rule.source != ScaleSource::Measured;
}

// The scale that a cast ends up with once its amax is known.
TFP8_INLINE ScaleRecord settle_scale(const ScaleRecord* stored, float amax, const ScaleRule& rule) {
  const bool recast =
      rule.source == ScaleSource::Guarded
          ? is_stale(stored->scale, stored->mark != 0, amax, rule)
          : rule.source == ScaleSource::Hinted && scale_for(amax, rule) != stored->scale;
  const bool fresh = recast || rule.source == ScaleSource::Measured;
  const float scale = fresh ? scale_for(amax, rule) : stored->scale;
  return {1 / scale, scale, amax, recast ? 1.0F : 0.0F};
}

}  // namespace tfp8
