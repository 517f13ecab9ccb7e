#include "streams.h"

#include "../elementwise.h"
#include "../streams/backward.h"
#include "simd.h"

namespace megadeep::cpu {
namespace {

// The Row of ../streams/forward.h: one vector's lanes go along the row, and held rows stay in the cache.
template <bool kWholeVectors>
struct Row {
  using Values = Floats;
  using Sum = Floats;

  struct Held {
    float* memory;

    template <class Span>
    Floats get(Span at) const {
      return cpu::load(memory, at);
    }
    template <class Span>
    void set(Span at, Floats values) {
      cpu::store(memory, at, values);
    }
  };

  int64_t width;
  float* memory;

  Held hold(int number) const { return {memory + number * width}; }

  template <class Body>
  void each(Body body) const {
    if constexpr (kWholeVectors) {
      for (int64_t column = 0; column < width; column += kLanes) body(Whole{column});
    } else {
      for_each_span(0, width, body);
    }
  }

  template <class Element, class Span>
  static Floats load(const Element* row, Span at) {
    return cpu::load(row, at);
  }
  template <class Span>
  static Floats parameter(const float* row, Span at) {
    return cpu::load(row, at);
  }
  template <class Element, class Span>
  static void store(Element* row, Span at, Floats values) {
    cpu::store(row, at, values);
  }
  template <class Span>
  static Floats drop(const Dropout& dropout, RowSeed seed, Span at, Floats values) {
    return cpu::drop(dropout, seed, at.column, values);
  }
  template <class Span>
  static Floats within(Span at, Floats values) {
    return cpu::within(at, values);
  }

  static Floats fold(Floats values) { return values; }
  static float total(Floats sum) { return sum_lanes(sum); }
  static streams::Pair totals(Floats first, Floats second) { return {sum_lanes(first), sum_lanes(second)}; }
  static Floats tally(const float* floats) { return cpu::load(floats, Whole{0}); }
  static void set_tally(float* floats, Floats sum) { cpu::store(floats, Whole{0}, sum); }
  static float inverse_root(float value) { return 1.0f / __builtin_sqrtf(value); }
  static bool leads() { return true; }
};

// The structs come by value so that the compiler knows that no store changes them.
template <class Element, class Row>
__attribute__((flatten)) void forward_rows(const Row row, const streams::Forward call, RowRange rows) {
  for (int64_t number = rows.begin; number < rows.end; ++number)
    streams::forward_row<Element>(row, call, number);
}

template <class Element, class Row>
__attribute__((flatten)) void backward_rows(const Row row, const streams::Backward call, RowRange rows,
                                            const streams::Workspace space) {
  streams::backward_group<Element>(row, call, space, row.memory, rows.begin, rows.end, 1);
}

// Calls visit(Element{}, row). A row's tail is moved by memcpy, whose mere presence costs the loops
// registers.
template <class Visit>
void with_row(const streams::Numbers& numbers, float* memory, Visit visit) {
  with_element_type(numbers.bfloat16, [&](auto element) {
    if (numbers.width % kLanes == 0) return visit(element, Row<true>{numbers.width, memory});
    visit(element, Row<false>{numbers.width, memory});
  });
}

void forward(const streams::Forward& call, RowRange rows, float* memory) {
  with_row(call.numbers, memory,
           [&](auto element, auto row) { forward_rows<decltype(element)>(row, call, rows); });
}

void backward(const streams::Backward& call, RowRange rows, const streams::Workspace& space, float* memory) {
  with_row(call.numbers, memory,
           [&](auto element, auto row) { backward_rows<decltype(element)>(row, call, rows, space); });
}

}  // namespace

#if defined(MEGADEEP_AVX512)
const StreamsKernels kAvx512Streams = {forward, backward};
#elif defined(MEGADEEP_AVX2)
const StreamsKernels kAvx2Streams = {forward, backward};
#else
const StreamsKernels kBaselineStreams = {forward, backward};
#endif

}  // namespace megadeep::cpu
