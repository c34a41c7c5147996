// Rotary embedding (rope), one token at a time.
#include "backends/cpu/convert.h"
#include "backends/cpu/kernels.h"

namespace tfp8::cpu::TFP8_ISA {
namespace {

constexpr int64_t kPairsAtOnce = kTileCols / 2;

// A vector of floats, two to a lane, and one value for each such lane.
using Neighbours = uint64_t __attribute__((vector_size(sizeof(Floats))));
using HalfWords = uint32_t __attribute__((vector_size(sizeof(Floats) / 2)));

// The cosines and sines for one channel of some pairs.
struct Angles {
  Stretch cos, sin;

  void read(const Rotation& rotation, int64_t token, int64_t pair, int64_t count, int channel) {
    const auto read_table = [&](const RotaryTable& table, int64_t entry, Stretch& to) {
      const int64_t start = table.start(token / rotation.inner, token % rotation.inner);
      read_floats(table.values.data, table.values.dtype, start + entry + pair, count, to.values);
    };
    read_table(rotation.cos, channel * rotation.second_entry(), cos);
    read_table(rotation.sin, rotation.sine_entry(channel), sin);
    for (int64_t i = 0; i < count; i += kLanes) {
      store(sin.values + i, load<Floats>(sin.values + i) * rotation.sine_sign());
    }
  }

  // Gives both neighbours their pair's angle, and the first one's sine its minus sign.
  void interleave(const Angles& pairs, int64_t count) {
    const auto twice = [](const float* values) {
      const auto once = __builtin_convertvector(load<HalfWords>(values), Neighbours);
      return once << 32 | once;
    };
    for (int64_t i = 0; i < count; i += kLanes / 2) {
      store(cos.values + 2 * i, twice(pairs.cos.values + i));
      store(sin.values + 2 * i, twice(pairs.sin.values + i) ^ 0x80000000U);
    }
  }
};

template <Dtype dtype>
void rotate_neighbours(const Rotation& rotation, int64_t from, int64_t to, int64_t count,
                       const Angles& angles) {
  for_vectors(2 * count, [&](int64_t i, auto lanes) {
    const Floats x = load_at<dtype>(rotation.input, from + i, lanes);
    const auto swapped = as<Floats>(as<Neighbours>(x) << 32 | as<Neighbours>(x) >> 32);
    store_at<dtype>(
        rotation.out, to + i, lanes,
        x * load<Floats>(angles.cos.values + i) + swapped * load<Floats>(angles.sin.values + i));
  });
}

template <Dtype dtype>
void rotate_halves(const Rotation& rotation, int64_t from, int64_t to, int64_t count,
                   const Angles& first, const Angles& second) {
  const char* x = static_cast<const char*>(rotation.input) + from * size_of(dtype);
  char* out = static_cast<char*>(rotation.out) + to * size_of(dtype);
  const int64_t pairs = rotation.pairs;
  for_vectors(count, [&](int64_t i, auto lanes) {
    const Floats a = load_at<dtype>(x, i, lanes);
    const Floats b = load_at<dtype>(x, pairs + i, lanes);
    store_at<dtype>(
        out, i, lanes,
        a * load<Floats>(first.cos.values + i) - b * load<Floats>(first.sin.values + i));
    store_at<dtype>(
        out, pairs + i, lanes,
        b * load<Floats>(second.cos.values + i) + a * load<Floats>(second.sin.values + i));
  });
}

}  // namespace

void rotate_token(const Rotation& rotation, int64_t token) {
  const int64_t from = token / rotation.inner * rotation.outer_stride +
                       token % rotation.inner * rotation.inner_stride;
  const int64_t to = token * rotation.heads * rotation.width;
  Angles first;
  Angles second;
  for (int64_t pair = 0; pair < rotation.pairs; pair += kPairsAtOnce) {
    const int64_t count = smaller(kPairsAtOnce, rotation.pairs - pair);
    first.read(rotation, token, pair, count, 0);
    if (rotation.form.interleaved) {
      second.interleave(first, count);
    } else {
      second.read(rotation, token, pair, count, 1);
    }
    for (int64_t head = 0; head < rotation.heads; ++head) {
      const int64_t x = from + head * rotation.head_stride;
      const int64_t out = to + head * rotation.width;
      with_dtype(rotation.dtype, [&]<Dtype dtype>() {
        if (rotation.form.interleaved) {
          rotate_neighbours<dtype>(rotation, x + 2 * pair, out + 2 * pair, count, second);
        } else {
          rotate_halves<dtype>(rotation, x + pair, out + pair, count, first, second);
        }
      });
    }
  }

  const int64_t size = size_of(rotation.dtype);
  const int64_t turned = 2 * rotation.pairs;
  for (int64_t head = 0; turned < rotation.width && head < rotation.heads; ++head) {
    memcpy(static_cast<char*>(rotation.out) + (to + head * rotation.width + turned) * size,
           static_cast<const char*>(rotation.input) +
               (from + head * rotation.head_stride + turned) * size,
           (rotation.width - turned) * size);
  }
}

}  // namespace tfp8::cpu::TFP8_ISA
