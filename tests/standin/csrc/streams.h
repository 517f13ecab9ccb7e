// Streams and events. Work runs at once, so they matter only to a capture: it takes in the streams that join it.
#pragma once

#include <c10/core/impl/FakeGuardImpl.h>

#include <map>
#include <thread>

namespace standin {

// The capture under way. PyTorch allows one at a time in a process.
struct Capture {
  int64_t number = 0;  // 0: there is none
  c10::StreamId origin = 0;
  std::map<c10::StreamId, bool> streams;  // those in it, and whether each has work that no other waits for
  std::thread::id thread;
  bool binds_other_threads = false, invalid = false;

  bool takes(c10::StreamId stream) const { return number && streams.count(stream); }

  void refuse(const std::string& reason) {
    invalid = true;
    TORCH_CHECK(false, "CUDA error: ", reason);
  }
};

inline Capture& capture = *new Capture;

// An event, as a number: the capture in which it was recorded and its stream, or 0 outside any.
constexpr int64_t kStreams = 1 << 20;

inline int64_t record_event(c10::StreamId stream) {
  return capture.takes(stream) ? capture.number * kStreams + stream : 0;
}

inline void wait_for_event(c10::StreamId stream, int64_t event) {
  if (!capture.number || event / kStreams != capture.number) {
    if (capture.takes(stream)) capture.refuse("dependency created on uncaptured work in another stream");
    return;
  }
  if (stream == 0) capture.refuse("operation would make the legacy stream depend on a capturing blocking stream");
  if (event % kStreams == stream) return;
  capture.streams[event % kStreams] = false;
  capture.streams[stream] = true;
}

// Holds each thread's current device and stream. Autograd runs a node on the stream that it was made on.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using State = c10::impl::FakeGuardImpl<c10::kCUDA>;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::Device exchangeDevice(c10::Device device) const override { return State().exchangeDevice(device); }
  c10::Device getDevice() const override { return State().getDevice(); }
  void setDevice(c10::Device device) const override { State().setDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { State().uncheckedSetDevice(device); }
  c10::Stream getStream(c10::Device device) const override { return State().getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return State().exchangeStream(stream); }
  c10::DeviceIndex deviceCount() const noexcept override { return State().deviceCount(); }
  bool queryEvent(void*) const override { return true; }

  // The 1 keeps it from being a null pointer.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(record_event(stream.id()) + 1);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) wait_for_event(stream.id(), reinterpret_cast<int64_t>(event) - 1);
  }
};

inline c10::Device current_device() { return Guard().getDevice(); }
inline c10::StreamId current_stream() { return Guard().getStream(current_device()).id(); }
inline bool capturing() { return capture.takes(current_stream()); }

}  // namespace standin
