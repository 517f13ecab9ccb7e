#include "fp8.h"

#include "../fp8/format.h"
#include "simd.h"

namespace megadeep::cpu {
namespace {

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

#if defined(__AVX512F__)  // GCC would convert lane by lane.
MEGADEEP_INLINE Bytes to_bytes(Words words) { return Bytes(_mm512_cvtepi32_epi8(__m512i(words))); }
MEGADEEP_INLINE Words to_words(Bytes bytes) { return Words(_mm512_cvtepu8_epi32(__m128i(bytes))); }
#else
MEGADEEP_INLINE Bytes to_bytes(Words words) { return __builtin_convertvector(narrow(words), Bytes); }
MEGADEEP_INLINE Words to_words(Bytes bytes) { return widen(__builtin_convertvector(bytes, Shorts)); }
#endif

MEGADEEP_INLINE Words larger_magnitude(Words largest, Floats values) {
  const Words magnitude = Words(values) & fp8::kMagnitude;
  return magnitude > largest ? magnitude : largest;
}

MEGADEEP_INLINE Bytes encoded(Floats values) { return to_bytes(fp8::encode<Words>(values)); }

void cast_row(const BFloat16* x, int64_t width, uint8_t* values, float* scale) {
  Words by_lane{};
  for (int64_t column = 0; column < width; column += kLanes)
    by_lane = larger_magnitude(by_lane, load(x, Whole{column}));
  uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = by_lane[lane] > largest ? by_lane[lane] : largest;
  const fp8::Scale found = fp8::scale_of(largest);
  *scale = found.value;
  for (int64_t column = 0; column < width; column += kLanes)
    store_bits(values, Whole{column}, encoded(load(x, Whole{column}) * found.inverse));
}

// Casts kLanes neighbouring columns, from `x` on, into as many rows.
void cast_columns(const BFloat16* x, int64_t rows, int64_t width, uint8_t* values, float* scales) {
  Words largest{};
  for (int64_t row = 0; row < rows; ++row) largest = larger_magnitude(largest, load(x, Whole{row * width}));
  Floats inverses{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const fp8::Scale found = fp8::scale_of(largest[lane]);
    scales[lane] = found.value, inverses[lane] = found.inverse;
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Bytes bytes = encoded(load(x, Whole{row * width}) * inverses);
    for (int lane = 0; lane < kLanes; ++lane) values[lane * rows + row] = bytes[lane];
  }
}

void cast(const fp8::Cast& call, RowRange results) {
  const int64_t each = call.transposed ? call.width : call.rows;
  const int64_t length = call.transposed ? call.rows : call.width;
  for (int64_t result = results.begin; result < results.end; ++result) {
    const BFloat16* x = call.x + (call.offsets ? call.offsets[result / each] : 0);
    uint8_t* values = call.out.values + result * length;
    if (!call.transposed) {
      cast_row(x + result % each * length, length, values, call.out.scales + result);
    } else if (result % kLanes == 0) {  // A vector's columns go to the thread that has the first of them.
      cast_columns(x + result % each, call.rows, call.width, values, call.out.scales + result);
    }
  }
}

// A NaN value comes only with a NaN scale, so it needs no case of its own.
void widen_rows(const fp8::Widen& given, RowRange rows) {
  const fp8::Widen call = given;  // No store can change a copy, so its fields stay in registers.
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t at = row * call.width; at < (row + 1) * call.width; at += kLanes) {
      const Words bits = to_words(load_bits<Bytes>(call.x.values, Whole{at}));
      const Words magnitude = bits & 0x7F, normal = (magnitude << 20) + fp8::kExponentBiasGap;
      const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-9f);
      const Floats values = Floats((magnitude < 8 ? subnormal : normal) | ((bits & 0x80) << 24));
      store(call.out, Whole{at}, values * call.x.scales[row]);
    }
  }
}

}  // namespace

#if defined(MEGADEEP_AVX512)
const Fp8Kernels kAvx512Fp8 = {cast, widen_rows};
#elif defined(MEGADEEP_AVX2)
const Fp8Kernels kAvx2Fp8 = {cast, widen_rows};
#else
const Fp8Kernels kBaselineFp8 = {cast, widen_rows};
#endif

}  // namespace megadeep::cpu
