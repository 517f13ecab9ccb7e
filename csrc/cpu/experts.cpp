#include "experts.h"

#include "../elementwise.h"
#include "../experts/gating.h"
#include "../experts/rows.h"
#include "simd.h"

namespace megadeep::cpu {
namespace {

// The Team of ../experts/gating.h.
struct OneThread {
  static constexpr int kSlots = experts::kMostExperts;

  template <class Body>
  static void each(int count, Body body) {
    for (int index = 0; index < count; ++index) body(index);
  }
  template <class Body>
  static void each_held(int count, Body body) {
    for (int index = 0; index < count; ++index) body(index, index);
  }
  static bool owns(int) { return true; }
  static float sum(float value) { return value; }
  template <class Value>
  static Value most(Value value) {
    return value;
  }
  static void wait() {}
};

// The Row of ../experts/rows.h.
struct Row {
  using Values = Floats;
  using Sum = Floats;

  template <class Body>
  static void each(int64_t width, Body body) {
    for_each_span(0, width, body);
  }
  template <class Element, class Span>
  static Floats load(const Element* row, Span at) {
    return cpu::load(row, at);
  }
  template <class Element, class Span>
  static void store(Element* row, Span at, Floats values) {
    cpu::store(row, at, values);
  }
  static Floats fold(Floats values) { return values; }
  static float total(Floats sum) { return sum_lanes(sum); }
  static bool leads() { return true; }
};

// Each kernel copies its call, so that the compiler knows that no store changes it.
__attribute__((flatten)) void choose_tokens(const experts::Route& given, RowRange tokens) {
  const experts::Route call = given;
  for (int64_t token = tokens.begin; token < tokens.end; ++token)
    experts::route_token<OneThread>(call, token);
}

// A counting sort. An expert's end starts at its first row, and moves on with each choice.
void place(const experts::Route& given) {
  const experts::Route call = given;
  const int active = call.gating.active;
  for (int expert = 0; expert < call.gating.experts; ++expert) call.counts[expert] = 0;
  for (int64_t token = 0; token < call.gating.tokens; ++token) {
    for (int64_t choice = token * active; choice < (token + 1) * active; ++choice) {
      ++call.counts[call.chosen[choice]];
      if (call.loads) call.loads[call.chosen[choice]] += call.counted[token];
    }
  }
  for (int expert = 0, start = 0; expert < call.gating.experts; start += call.counts[expert++])
    call.ends[expert] = start;
  for (int64_t choice = 0; choice < call.gating.tokens * active; ++choice)
    call.places[choice] = call.ends[call.chosen[choice]]++;
}

__attribute__((flatten)) void logits_gradient(const experts::LogitsGradient& given, RowRange tokens) {
  const experts::LogitsGradient call = given;
  for (int64_t token = tokens.begin; token < tokens.end; ++token)
    experts::differentiate_token<OneThread>(call, token);
}

template <class Call>
__attribute__((flatten)) void move_rows(const Call& given, RowRange rows) {
  with_element_type(given.shape.bfloat16, [&](auto element) {
    const Call call = given;
    for (int64_t row = rows.begin; row < rows.end; ++row)
      experts::move_row<decltype(element), Row>(call, row);
  });
}

void add_used(const experts::AddUsed& given, RowRange range) {
  const experts::AddUsed call = given;
  for (int64_t expert = range.begin; expert < range.end; ++expert) {
    if (experts::has_rows(call, expert))
      Row::each(call.width, [&](auto at) { experts::add_terms<Row>(call, expert, at); });
  }
}

constexpr ExpertKernels kThisBuild = {choose_tokens, place,     logits_gradient, move_rows,
                                      move_rows,     move_rows, add_used};

}  // namespace

#if defined(MEGADEEP_AVX512)
const ExpertKernels kAvx512Experts = kThisBuild;
#elif defined(MEGADEEP_AVX2)
const ExpertKernels kAvx2Experts = kThisBuild;
#else
const ExpertKernels kBaselineExperts = kThisBuild;
#endif

}  // namespace megadeep::cpu
