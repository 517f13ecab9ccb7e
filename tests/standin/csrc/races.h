// Uses of device memory by streams that nothing puts in order.
#pragma once

#include <deque>
#include <set>

#include "footprint.h"
#include "order.h"

namespace standin {

struct Use {
  std::string describe() const {
    return c10::str(*name, ", which ", writes ? "writes" : "reads", " it on stream ", moment.stream);
  }

  const std::string* name;
  Footprint place;
  bool writes;
  Moment moment;
};

// One allocation's uses that the host has not waited for.
struct History {
  c10::StreamId home = 0;  // the stream that it was allocated on
  std::map<c10::StreamId, std::deque<Use>> uses;
  std::set<c10::StreamId> recorded;  // by record_stream
};

// The caching allocator hands a freed block to the next allocation on its home stream, and waits for nothing.
// Any allocation on that stream is taken to be the one.
class Races {
 public:
  const std::string* name(const std::string& text) {
    const std::lock_guard locked(lock_);
    return &*names_.insert(text).first;
  }

  void use(History& history, const Use& use) {
    const auto stream = use.moment.stream;
    const std::lock_guard locked(lock_);
    for (auto entry = history.uses.begin(); entry != history.uses.end();) {
      auto& uses = entry->second;
      while (!uses.empty() && order.is_over(uses.front().moment)) uses.pop_front();
      for (auto other = uses.rbegin(); other != uses.rend() && !order.precedes(other->moment, stream); ++other) {
        TORCH_CHECK(!(use.writes || other->writes) || !use.place.overlaps(other->place),
                    "a race in device memory: ", use.describe(), ", does not wait for ", other->describe());
      }
      entry = uses.empty() && entry->first != stream ? history.uses.erase(entry) : std::next(entry);
    }
    auto& own = history.uses[stream];
    if (!own.empty() && use.writes >= own.back().writes && use.place.holds(own.back().place)) own.pop_back();
    own.push_back(use);
  }

  void record(History& history, c10::StreamId stream) {
    const std::lock_guard locked(lock_);
    history.recorded.insert(stream);
  }

  void allocate(History& history, const Footprint& place, c10::StreamId stream) {
    static const std::string earlier = "a freed tensor's last kernel";
    const std::lock_guard locked(lock_);
    history.home = stream;
    auto& last_uses = freed_[stream];
    for (auto next = last_uses.begin(); next != last_uses.end();) {
      const auto [user, use] = *next;
      if (user == stream) {
        history.uses[stream].push_back({&earlier, place, true, use.moment});
        ++next;
        continue;
      }
      next = last_uses.erase(next);
      TORCH_CHECK(order.precedes(use.moment, stream), "device memory was freed too early: stream ", stream,
                  " allocates it again, and does not wait for ", use.describe(), "; wait, or call record_stream");
    }
  }

  void free(const History& history) {
    const std::lock_guard locked(lock_);
    auto& last_uses = freed_[history.home];
    for (const auto& [stream, uses] : history.uses) {
      if (uses.empty() || (stream != history.home && history.recorded.count(stream))) continue;
      auto& last = last_uses.emplace(stream, uses.back()).first->second;
      if (last.moment.epoch < uses.back().moment.epoch) last = uses.back();
    }
  }

 private:
  std::mutex lock_;
  std::set<std::string> names_;
  std::map<c10::StreamId, std::map<c10::StreamId, Use>> freed_;  // by home, and then by the stream that used it
};

inline Races& races = *new Races;

}  // namespace standin
