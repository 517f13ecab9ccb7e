// What this process has asked of its GPU so far, by kind ("launch", "sync", ...) and name.
#pragma once

#include <map>
#include <mutex>
#include <string>

namespace standin {

class Counts {
 public:
  void add(const std::string& kind, const std::string& name, int64_t amount = 1) {
    const std::lock_guard locked(lock_);
    totals_[kind + '\t' + name] += amount;
  }

  // A line for each total: kind, name and amount, between tabs.
  std::string table() {
    const std::lock_guard locked(lock_);
    std::string text;
    for (const auto& [key, amount] : totals_) text += key + '\t' + std::to_string(amount) + '\n';
    return text;
  }

 private:
  std::mutex lock_;
  std::map<std::string, int64_t> totals_;
};

inline Counts& counts = *new Counts;  // Never destroyed: autograd's threads outlive main().

}  // namespace standin
