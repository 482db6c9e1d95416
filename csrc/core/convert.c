#include "core/convert.h"

#include <math.h>
#include <string.h>

enum { F16_FRACTION_BITS = 10, BF16_FRACTION_BITS = 7 };

static float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static float widen_f16(uint16_t half) {
  const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
  const uint32_t shifted = (uint32_t)(half & 0x7fff) << 13;
  if ((half & 0x7c00) == 0x7c00) return from_bits(sign | 0x7f800000 | shifted);
  // Scaled from an integer, so that it holds when the process flushes subnormals.
  if ((half & 0x7c00) == 0) return (sign ? -0x1p-24F : 0x1p-24F) * (float)(half & 0x3ff);
  return from_bits(sign | (shifted + ((127U - 15U) << 23)));
}

static uint16_t narrow(double value, int fraction_bits) {
  const int exponent_bits = 15 - fraction_bits;
  const int infinity = ((1 << exponent_bits) - 1) << fraction_bits;
  const int sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value)) return (uint16_t)(infinity | 1 << (fraction_bits - 1));
  if (isinf(value)) return (uint16_t)(sign | infinity);
  if (value == 0) return (uint16_t)sign;
  const int least_exponent = 2 - (1 << (exponent_bits - 1));
  const int exponent = ilogb(value) > least_exponent ? ilogb(value) : least_exponent;
  // The leading one carries into the exponent field, as does a fraction that rounds up.
  const int steps = (int)lrint(ldexp(fabs(value), fraction_bits - exponent));
  const int magnitude = ((exponent - least_exponent) << fraction_bits) + steps;
  return (uint16_t)(sign | (magnitude < infinity ? magnitude : infinity));
}

#define READ_EACH(type, widened)                   \
  for (int i = 0; i < count; ++i) {                \
    type item;                                     \
    memcpy(&item, from + i * stride, sizeof item); \
    values[i] = (widened);                         \
  }

void fo_read_run(double* values, int count, const char* from, int64_t stride, fo_dtype dtype) {
  switch (dtype) {
    case FO_F16:
      READ_EACH(uint16_t, widen_f16(item));
      break;
    case FO_BF16:
      READ_EACH(uint16_t, from_bits((uint32_t)item << 16));
      break;
    case FO_F32:
      READ_EACH(float, item);
      break;
    case FO_F64:
      READ_EACH(double, item);
      break;
    default:
      READ_EACH(uint8_t, item != 0);
  }
}

#define WRITE_EACH(type, rounded)                \
  for (int i = 0; i < count; ++i) {              \
    const type item = (rounded);                 \
    memcpy(to + i * stride, &item, sizeof item); \
  }

void fo_write_run(const double* values, int count, char* to, int64_t stride, fo_dtype dtype) {
  switch (dtype) {
    case FO_F16:
      WRITE_EACH(uint16_t, narrow(values[i], F16_FRACTION_BITS));
      break;
    case FO_BF16:
      WRITE_EACH(uint16_t, narrow(values[i], BF16_FRACTION_BITS));
      break;
    case FO_F32:
      WRITE_EACH(float, (float)values[i]);
      break;
    default:
      WRITE_EACH(double, values[i]);
  }
}
