// Answers the requests of client.py with the CUDA kernels.
//
// A request is a line with the direction and the problem, then for each buffer a line "role bytes
// misalignment" and, unless it is only an output, its bytes. The answer is the outputs' bytes.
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

template <class Addresses>
Addresses read_buffers(std::deque<Buffer>& buffers) {
  Addresses addresses{};
  for (uintptr_t& address : addresses) {
    std::string role;
    size_t bytes, misalignment;
    (std::cin >> role >> bytes >> misalignment).ignore();
    if (role == "absent") continue;
    const Buffer& buffer = buffers.emplace_back(bytes, misalignment, role != "input");
    if (role != "output") std::cin.read(buffer.data, bytes);
    address = reinterpret_cast<uintptr_t>(buffer.data);
  }
  return addresses;
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  const cuda::Kernels kernels(0);
  for (std::string direction; std::cin >> direction;) {
    ProblemTuple fields;
    std::apply([](auto&... field) { (std::cin >> ... >> field); }, fields);
    std::deque<Buffer> memory;
    if (direction == "forward") {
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
