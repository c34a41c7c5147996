// Computes a stretch of one row of a Source into FP32, where it stays in the L1 cache.
#pragma once

#include "backends/cpu/convert.h"
#include "core/source.h"

namespace tfp8::cpu::TFP8_ISA {

// Columns [col, col + count) of every row.
class RowReader {
 public:
  RowReader(const Source& source, int64_t col, int64_t count)
      : source_(source), col_(col), count_(count) {
    if (source.producer != Producer::Norm) return;
    read_floats(source.gain.data, source.gain.dtype, col, count, gain_.values);
    if (source.shift.data != nullptr) {
      read_floats(source.shift.data, source.shift.dtype, col, count, shift_.values);
    } else {
      memset(shift_.values, 0, sizeof shift_.values);
    }
  }

  // Fills `out` up to padded(count), with zeros wherever the source has nothing.
  void read(int64_t row, float* out) const {
    const bool gathers = source_.producer == Producer::Gather;
    const bool present = gathers ? source_.token_of(row) >= 0 : source_.has_row(row);
    const int64_t filled = present ? count_ : 0;
    if (filled > 0) compute(row, out);
    if (filled < padded(count_)) memset(out + filled, 0, (padded(count_) - filled) * sizeof(float));
  }

 private:
  void compute(int64_t row, float* out) const {
    switch (source_.producer) {
      case Producer::Identity:
        return read_input(row, col_, count_, out);
      case Producer::Norm:
        return normalize(row, out);
      case Producer::Activation:
        read_input(row, col_, count_, out);
        apply_activation<false>(out, count_);
        if (source_.gated) multiply_by_value(row, col_, count_, out);
        return;
      case Producer::ActivationGrad:
        return differentiate(row, out);
      case Producer::Gather:
        return gather(row, out);
    }
  }

  void read_input(int64_t row, int64_t col, int64_t count, float* out) const {
    for (int64_t done = 0; done < count;) {
      const int64_t run = smaller(count - done, source_.part_end(col + done) - (col + done));
      read_floats(source_.at(row, col + done), source_.dtype, 0, run, out + done);
      done += run;
    }
  }

  static void multiply_by(const Stretch& factor, int64_t count, float* out) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(out + i, load<Floats>(out + i) * load<Floats>(factor.values + i));
    }
  }

  void multiply_by_value(int64_t row, int64_t col, int64_t count, float* out) const {
    Stretch value;
    read_input(row, source_.width + col, count, value.values);
    multiply_by(value, count, out);
  }

  void multiply_by_grad(int64_t row, int64_t col, int64_t count, float* out) const {
    Stretch grad;
    read_floats(source_.grad, source_.dtype, row * source_.width + col, count, grad.values);
    multiply_by(grad, count, out);
  }

  template <bool slope>
  void apply_activation(float* values, int64_t count) const {
    with_activation(source_.activation, [&]<Activation kind>() {
      for (int64_t i = 0; i < count; i += kLanes) {
        const auto result = activate<Math, kind>(load<Floats>(values + i));
        store(values + i, slope ? result.slope : result.value);
      }
    });
  }

  void gather(int64_t row, float* out) const {
    read_input(source_.token_of(row), col_, count_, out);
    if (source_.gain.data == nullptr) return;
    const float gain = source_.gain_of_row(row);
    for (int64_t i = 0; i < count_; i += kLanes) store(out + i, load<Floats>(out + i) * gain);
  }

  void normalize(int64_t row, float* out) const {
    read_input(row, col_, count_, out);
    const RowStats stats = source_.stats[row];
    const float offset = source_.gain_offset;
    for (int64_t i = 0; i < count_; i += kLanes) {
      const Floats unit = (load<Floats>(out + i) - stats.mean) * stats.rstd;
      const Floats gain = load<Floats>(gain_.values + i) + offset;
      store(out + i, multiply_add(unit, gain, load<Floats>(shift_.values + i)));
    }
  }

  // Gated, the left half is grad * act'(left) * right and the right half is grad * act(left).
  void differentiate(int64_t row, float* out) const {
    const int64_t first = source_.first_grad_col() + col_;
    const int64_t left = larger<int64_t>(0, smaller(count_, source_.width - first));
    if (left > 0) {
      read_input(row, first, left, out);
      apply_activation<true>(out, left);
      if (source_.gated) multiply_by_value(row, first, left, out);
      multiply_by_grad(row, first, left, out);
    }
    if (const int64_t right = count_ - left; right > 0) {
      const int64_t col = first + left - source_.width;
      read_input(row, col, right, out + left);
      apply_activation<false>(out + left, right);
      multiply_by_grad(row, col, right, out + left);
    }
  }

  const Source& source_;
  int64_t col_, count_;
  Stretch gain_, shift_;
};

}  // namespace tfp8::cpu::TFP8_ISA
