// What a GPU is sure to have done before what. Work runs at once here, so only these clocks know.
#pragma once

#include <c10/core/Stream.h>

#include <map>
#include <mutex>

namespace standin {

// A stream's work between two of its events.
struct Moment {
  c10::StreamId stream;
  int64_t epoch;
};

using Clock = std::map<c10::StreamId, int64_t>;  // for each stream, the last epoch that is over

class Order {
 public:
  Moment now(c10::StreamId stream) {
    const std::lock_guard locked(lock_);
    return {stream, clocks_[stream][stream] + 1};
  }

  Clock record(c10::StreamId stream) {
    const std::lock_guard locked(lock_);
    auto& clock = clocks_[stream];
    ++clock[stream];
    std::erase_if(clock, [&](const auto& each) { return each.first != stream && covers(host_, {each.first, each.second}); });
    return clock;
  }

  void wait(c10::StreamId stream, const Clock& event) {
    const std::lock_guard locked(lock_);
    join(clocks_[stream], event);
  }

  void host_waits(const Clock& event) {
    const std::lock_guard locked(lock_);
    join(host_, event);
  }

  void host_waits_for_all() {
    const std::lock_guard locked(lock_);
    for (auto& [stream, clock] : clocks_) host_[stream] = ++clock[stream];
  }

  // Whether the host has waited for it.
  bool is_over(Moment moment) {
    const std::lock_guard locked(lock_);
    return covers(host_, moment);
  }

  // Whether it ends before anything that is put on the stream from now on.
  bool precedes(Moment moment, c10::StreamId stream) {
    if (moment.stream == stream) return true;
    const std::lock_guard locked(lock_);
    return covers(host_, moment) || covers(clocks_[stream], moment);
  }

 private:
  static bool covers(const Clock& clock, Moment moment) {
    const auto found = clock.find(moment.stream);
    return found != clock.end() && found->second >= moment.epoch;
  }

  static void join(Clock& clock, const Clock& other) {
    for (const auto& [stream, epoch] : other) clock[stream] = std::max(clock[stream], epoch);
  }

  std::mutex lock_;
  std::map<c10::StreamId, Clock> clocks_;
  Clock host_;
};

inline Order& order = *new Order;

}  // namespace standin
