// Streams and events. They put work in order, and a capture takes in the streams that join it.
#pragma once

#include <c10/core/impl/FakeGuardImpl.h>

#include <map>
#include <thread>

#include "order.h"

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

struct Event {
  void record(c10::StreamId on) {
    stream = on;
    capture_number = capture.takes(on) ? capture.number : 0;
    clock = capture_number ? Clock() : order.record(on);
  }

  void hold_up(c10::StreamId waiter) const {
    if (!capture.number || capture_number != capture.number) {
      if (capture.takes(waiter)) capture.refuse("dependency created on uncaptured work in another stream");
      return order.wait(waiter, clock);
    }
    if (waiter == 0) capture.refuse("operation would make the legacy stream depend on a capturing blocking stream");
    if (waiter == stream) return;
    capture.streams[stream] = false;
    capture.streams[waiter] = true;
  }

  c10::StreamId stream = 0;
  int64_t capture_number = 0;  // 0: it was recorded outside any
  Clock clock;
};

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

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    static_cast<Event*>(*event)->record(stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) static_cast<Event*>(event)->hold_up(stream.id());
  }
  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override;
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

inline c10::Device current_device() { return Guard().getDevice(); }
inline c10::StreamId current_stream() { return Guard().getStream(current_device()).id(); }
inline bool capturing() { return capture.takes(current_stream()); }

}  // namespace standin
