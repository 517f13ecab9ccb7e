// Answers the requests of client.py with the CUDA kernels.
//
// A request is a line with the kernel and its numbers, then for each buffer a line "role bytes misalignment"
// and, unless it is only an output, its bytes. The fused op's tensors are its buffers. Other kernels' may
// share one, so a line "buffer offset" follows for each. The answer is the outputs' bytes.
#include <cstdlib>
#include <cstring>
#include <deque>
#include <iostream>

#include "arguments.h"
#include "cuda/kernels.h"

using namespace megadeep;

namespace {

// Ends exactly where its allocation ends, and starts as NaNs, so that overruns and unwritten elements show.
class Buffer {
 public:
  Buffer(size_t bytes, size_t misalignment, bool is_output) : bytes(bytes), is_output(is_output) {
    if (posix_memalign(&allocation_, 16, misalignment + bytes) != 0) throw std::bad_alloc();
    data = static_cast<char*>(allocation_) + misalignment;
    std::memset(data, 0xFF, bytes);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(allocation_); }

  char* data;
  const size_t bytes;
  const bool is_output;

 private:
  void* allocation_;
};

uintptr_t read_buffer(std::deque<Buffer>& buffers) {
  std::string role;
  size_t bytes, misalignment;
  (std::cin >> role >> bytes >> misalignment).ignore();
  if (role == "absent") return 0;
  const Buffer& buffer = buffers.emplace_back(bytes, misalignment, role != "input");
  if (role != "output") std::cin.read(buffer.data, bytes);
  return reinterpret_cast<uintptr_t>(buffer.data);
}

template <class Addresses>
Addresses read_buffers(std::deque<Buffer>& buffers) {
  Addresses addresses{};
  for (uintptr_t& address : addresses) address = read_buffer(buffers);
  return addresses;
}

template <class Numbers>
Numbers read_numbers() {
  Numbers numbers;
  std::apply([](auto&... number) { (std::cin >> ... >> number); }, numbers);
  return numbers;
}

template <class Signature>
auto read_call(std::deque<Buffer>& buffers) {
  const auto numbers = read_numbers<typename Signature::Numbers>();
  int count;
  for (std::cin >> count; count > 0; --count) read_buffer(buffers);
  typename Signature::Addresses addresses{};
  for (uintptr_t& address : addresses) {
    int64_t buffer, offset;
    std::cin >> buffer >> offset;
    if (buffer >= 0) address = reinterpret_cast<uintptr_t>(buffers[buffer].data + offset);
  }
  return Signature::unpack(numbers, addresses);
}

template <class Call>
void run_in_workspace(const cuda::Kernels& kernels, const Call& call) {
  const streams::Numbers& numbers = call.numbers;
  const int64_t floats = kernels.streams_workspace_floats(numbers.rows, numbers.streams, numbers.width);
  const Buffer workspace(floats * sizeof(float), 0, false);
  kernels.run(call, reinterpret_cast<float*>(workspace.data), nullptr);
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  const cuda::Kernels kernels(0);
  for (std::string kernel; std::cin >> kernel;) {
    std::deque<Buffer> memory;
    if (kernel == "activation") {
      kernels.run(read_call<ActivationSignature>(memory), nullptr);
    } else if (kernel == "affine") {
      kernels.run(read_call<AffineSignature>(memory), nullptr);
    } else if (kernel == "fp8_activation") {
      kernels.run(read_call<Fp8ActivationSignature>(memory), nullptr);
    } else if (kernel == "fp8_cast") {
      kernels.run(read_call<Fp8CastSignature>(memory), nullptr);
    } else if (kernel == "rotary") {
      kernels.run(read_call<RotarySignature>(memory), nullptr);
    } else if (kernel == "cross_entropy") {
      kernels.run(read_call<CrossEntropySignature>(memory), nullptr);
    } else if (kernel == "route") {
      kernels.run(read_call<RouteSignature>(memory), nullptr);
    } else if (kernel == "logits_gradient") {
      kernels.run(read_call<LogitsGradientSignature>(memory), nullptr);
    } else if (kernel == "scatter") {
      kernels.run(read_call<ScatterSignature>(memory), nullptr);
    } else if (kernel == "gather") {
      kernels.run(read_call<GatherSignature>(memory), nullptr);
    } else if (kernel == "gather_gradients") {
      kernels.run(read_call<GatherGradientsSignature>(memory), nullptr);
    } else if (kernel == "add_used") {
      kernels.run(read_call<AddUsedSignature>(memory), nullptr);
    } else if (kernel == "streams_forward") {
      run_in_workspace(kernels, read_call<StreamsForwardSignature>(memory));
    } else if (kernel == "streams_backward") {
      run_in_workspace(kernels, read_call<StreamsBackwardSignature>(memory));
    } else if (const auto fields = read_numbers<ProblemTuple>(); kernel == "forward") {
      const auto [problem, buffers] = forward_call(fields, read_buffers<ForwardAddresses>(memory));
      kernels.forward(problem, buffers, nullptr);
    } else {
      const auto [problem, buffers] = backward_call(fields, read_buffers<BackwardAddresses>(memory));
      const Buffer workspace(kernels.workspace_floats(problem.rows, problem.width) * sizeof(float), 0, false);
      kernels.backward(problem, buffers, reinterpret_cast<float*>(workspace.data), nullptr);
    }
    for (const Buffer& buffer : memory) {
      if (buffer.is_output) std::cout.write(buffer.data, buffer.bytes);
    }
    std::cout.flush();
  }
}
