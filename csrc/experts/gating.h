// One token's choice of experts, its gates and their gradient, for the CUDA kernels and their C++ twins.
//
// A Team stands for the workers that share a token: a warp, or one thread of a CPU.
//   each(count, body)        calls body(index) for this worker's share of the indices below `count`
//   each_held(count, body)   the same as body(slot, index), where `slot` is below kSlots
//   owns(index)              says whether that share includes the index
//   sum(value), most(value)  join all workers' values, and give each the result
//   wait()                   puts all workers' earlier writes before their later ones
#pragma once

#include <cmath>
#include <cstring>

#include "../dropout.h"
#include "call.h"

namespace megadeep::experts {

// An integer that orders as the float does, with NaN as minus infinity. The sum makes the two zeros equal.
MEGADEEP_INLINE uint32_t ordered(float value) {
  value = value != value ? -INFINITY : value + 0.0f;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

// Each round takes the best expert, and lowers its rank to 0, which is below that of minus infinity.
template <class Team>
MEGADEEP_INLINE void choose_experts(const Route& call, int64_t token) {
  const int experts = call.gating.experts, active = call.gating.active;
  const float* logits = call.logits + token * experts;
  uint32_t ranks[Team::kSlots];
  Team::each_held(experts, [&](int slot, int at) { ranks[slot] = ordered(logits[at] + call.balance[at]); });
  for (int choice = 0; choice < active; ++choice) {
    uint32_t best = 0, expert = 0;
    Team::each_held(experts, [&](int slot, int at) {
      expert = ranks[slot] > best ? at : expert;
      best = ranks[slot] > best ? ranks[slot] : best;
    });
    // The complement of the expert's number lets the lowest win a tie between workers too.
    expert = ~uint32_t(Team::most(uint64_t{best} << 32 | ~expert));
    Team::each_held(experts, [&](int slot, int at) { ranks[slot] = at == int(expert) ? 0 : ranks[slot]; });
    if (Team::owns(choice)) call.chosen[token * active + choice] = int32_t(expert);
  }
}

struct Softmax {
  float most, sum;

  MEGADEEP_METHOD float share(float value) const { return expf(value - most) / sum; }
};

template <class Team>
MEGADEEP_INLINE Softmax softmax_of(int count, const float* values) {
  float most = -INFINITY, sum = 0.0f;
  Team::each(count, [&](int at) { most = values[at] > most ? values[at] : most; });
  most = Team::most(most);
  Team::each(count, [&](int at) { sum += expf(values[at] - most); });
  return {most, Team::sum(sum)};
}

MEGADEEP_INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
MEGADEEP_INLINE float log_sigmoid(float x) { return (x < 0.0f ? x : 0.0f) - log1pf(expf(-fabsf(x))); }

// Each worker reads only the choices and gates that it has written itself.
template <class Team>
MEGADEEP_INLINE void route_token(const Route& call, int64_t token) {
  choose_experts<Team>(call, token);
  const Gating& gating = call.gating;
  const float* logits = call.logits + token * gating.experts;
  const int32_t* chosen = call.chosen + token * gating.active;
  float* gates = call.gates + token * gating.active;
  if (gating.sigmoid && !gating.normalises)
    return Team::each(gating.active, [&](int at) { gates[at] = gating.scale * sigmoid(logits[chosen[at]]); });
  Team::each(gating.active, [&](int at) {
    gates[at] = gating.sigmoid ? log_sigmoid(logits[chosen[at]]) : logits[chosen[at]];
  });
  const float* rivals = gating.normalises ? gates : logits;
  const Softmax softmax = softmax_of<Team>(gating.normalises ? gating.active : gating.experts, rivals);
  Team::each(gating.active, [&](int at) { gates[at] = gating.scale * softmax.share(gates[at]); });
}

template <class Team>
MEGADEEP_INLINE void differentiate_token(const LogitsGradient& call, int64_t token) {
  const Gating& gating = call.gating;
  const float* logits = call.logits + token * gating.experts;
  const int32_t* chosen = call.chosen + token * gating.active;
  const float *gates = call.gates + token * gating.active, *of_gates = call.of_gates + token * gating.active;
  float* of_logits = call.of_logits + token * gating.experts;

  float mean = 0.0f;  // of the gates' gradients, weighted by the scores
  Team::each(gating.active, [&](int at) { mean += of_gates[at] * (gates[at] / gating.scale); });
  mean = Team::sum(mean);
  if (gating.sigmoid || gating.normalises) {
    Team::each(gating.experts, [&](int at) { of_logits[at] = 0.0f; });
  } else {
    const Softmax softmax = softmax_of<Team>(gating.experts, logits);
    const float factor = -gating.scale * mean;
    Team::each(gating.experts, [&](int at) { of_logits[at] = factor * softmax.share(logits[at]); });
  }
  Team::wait();  // the chosen experts' gradients may now be overwritten
  if (gating.sigmoid && !gating.normalises) mean = 0.0f;
  Team::each(gating.active, [&](int at) {
    const float slope = gating.sigmoid ? sigmoid(-logits[chosen[at]]) : 1.0f;
    of_logits[chosen[at]] = gates[at] * (of_gates[at] - mean) * slope;
  });
}

}  // namespace megadeep::experts
