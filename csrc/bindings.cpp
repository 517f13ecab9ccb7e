// The module _megadeep_native. It uses no PyTorch headers, so one binary serves every PyTorch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "arguments.h"
#include "build_facts.h"  // written by setup.py
#include "cpu/kernels.h"
#include "cpu/tensor_memory.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace megadeep;

namespace {

// Calls data_ptr() on each tensor of a tuple; None gives zero. It is quicker here than in Python.
template <class Addresses>
Addresses addresses_of(const py::tuple& tensors) {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  Addresses addresses{};
  if (tensors.size() != addresses.size())
    throw std::invalid_argument("a kernel got the wrong number of tensors");
  for (size_t index = 0; index < addresses.size(); ++index) {
    PyObject* tensor = PyTuple_GET_ITEM(tensors.ptr(), index);
    if (tensor == Py_None) continue;
    const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor, data_ptr));
    if (!address) throw py::error_already_set();
    addresses[index] = address.cast<uintptr_t>();
  }
  return addresses;
}

void cpu_forward(const cpu::Kernels& kernels, const ProblemTuple& fields, const py::tuple& tensors,
                 int threads) {
  const auto [problem, buffers] = forward_call(fields, addresses_of<ForwardAddresses>(tensors));
  const py::gil_scoped_release released;
  kernels.forward(problem, buffers, threads);
}

void cpu_backward(const cpu::Kernels& kernels, const ProblemTuple& fields, const py::tuple& tensors,
                  int threads) {
  const auto [problem, buffers] = backward_call(fields, addresses_of<BackwardAddresses>(tensors));
  const py::gil_scoped_release released;
  kernels.backward(problem, buffers, threads);
}

using AttentionTuple = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                                  int64_t, int64_t, bool, bool>;

void cpu_attention(const cpu::Kernels& kernels, const AttentionTuple& fields, const py::tuple& tensors,
                   int threads) {
  const auto shape = std::apply([](auto... field) { return cpu::Attention{field...}; }, fields);
  const auto buffers = std::apply([](auto... address) { return cpu::AttentionBuffers{Address{address}...}; },
                                  addresses_of<std::array<uintptr_t, 7>>(tensors));
  const py::gil_scoped_release released;
  kernels.attention(shape, buffers, threads);
}

void cpu_product(const cpu::Kernels& kernels, const std::tuple<int, int64_t, int64_t, int64_t, bool>& fields,
                 const py::tuple& tensors, int threads) {
  const auto [form, rows, depth, columns, bfloat16] = fields;
  const auto [a, b, bias, c] = addresses_of<std::array<uintptr_t, 4>>(tensors);
  const cpu::Product call{cpu::Product::Form(form),
                          rows,
                          depth,
                          columns,
                          bfloat16,
                          Address{a},
                          Address{b},
                          Address{bias},
                          Address{c}};
  const py::gil_scoped_release released;
  kernels.product(call, threads);
}

using GroupedProductSignature = Signature<cpu::GroupedProduct, 4, int, Size, Size, Size, bool, Size>;

template <class Signature>
void cpu_run(const cpu::Kernels& kernels, const typename Signature::Numbers& numbers,
             const py::tuple& tensors, int threads) {
  const auto call = Signature::unpack(numbers, addresses_of<typename Signature::Addresses>(tensors));
  const py::gil_scoped_release released;
  kernels.run(call, threads);
}

// A capsule for torch.from_dlpack, which renames it as it takes the memory over.
py::object allocate(std::vector<int64_t> shape, uint8_t type_code, uint8_t type_bits, bool recycled) {
  auto tensor = std::make_unique<cpu::ExportedTensor>();
  tensor->sizes = std::move(shape);
  tensor->type_code = type_code, tensor->type_bits = type_bits;
  tensor->allocate(recycled);
  return py::capsule(tensor.release(), "dltensor", [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor"))
      delete static_cast<cpu::ExportedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  });
}

#if MEGADEEP_WITH_CUDA
void cuda_forward(const cuda::Kernels& kernels, const ProblemTuple& fields, const py::tuple& tensors,
                  uintptr_t stream) {
  const auto [problem, buffers] = forward_call(fields, addresses_of<ForwardAddresses>(tensors));
  const py::gil_scoped_release released;
  kernels.forward(problem, buffers, Address{stream});
}

void cuda_backward(const cuda::Kernels& kernels, const ProblemTuple& fields, const py::tuple& tensors,
                   uintptr_t workspace, uintptr_t stream) {
  const auto [problem, buffers] = backward_call(fields, addresses_of<BackwardAddresses>(tensors));
  const py::gil_scoped_release released;
  kernels.backward(problem, buffers, Address{workspace}, Address{stream});
}

template <class Signature>
void cuda_run(const cuda::Kernels& kernels, const typename Signature::Numbers& numbers,
              const py::tuple& tensors, uintptr_t stream) {
  const auto call = Signature::unpack(numbers, addresses_of<typename Signature::Addresses>(tensors));
  const py::gil_scoped_release released;
  kernels.run(call, Address{stream});
}

template <class Signature>
void cuda_run_in_workspace(const cuda::Kernels& kernels, const typename Signature::Numbers& numbers,
                           const py::tuple& tensors, uintptr_t workspace, uintptr_t stream) {
  const auto call = Signature::unpack(numbers, addresses_of<typename Signature::Addresses>(tensors));
  const py::gil_scoped_release released;
  kernels.run(call, Address{workspace}, Address{stream});
}
#endif

}  // namespace

PYBIND11_MODULE(_megadeep_native, module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.attr("OPENMP") = cpu::has_openmp();
  module.attr("OPENMP_MISSING") = MEGADEEP_OPENMP_MISSING;
  module.attr("AVX512_BF16_MISSING") = MEGADEEP_AVX512_BF16_MISSING;
  module.attr("CUDA_ARCHITECTURES") = MEGADEEP_CUDA_ARCHITECTURES;
  module.attr("CUDA_MISSING") = MEGADEEP_CUDA_MISSING;

  module.def("idle_block_bytes", cpu::idle_block_bytes);
  module.def("allocate", allocate);

  module.def("instruction_sets", cpu::instruction_sets);
  py::class_<cpu::Kernels>(module, "CpuKernels")
      .def(py::init<const std::string&>())
      .def("forward", cpu_forward)
      .def("backward", cpu_backward)
      .def("attention", cpu_attention)
      .def("product", cpu_product)
      .def("grouped_product", cpu_run<GroupedProductSignature>)
      .def("activation", cpu_run<ActivationSignature>)
      .def("affine", cpu_run<AffineSignature>)
      .def("rotary", cpu_run<RotarySignature>)
      .def("cross_entropy", cpu_run<CrossEntropySignature>)
      .def("route", cpu_run<RouteSignature>)
      .def("logits_gradient", cpu_run<LogitsGradientSignature>)
      .def("scatter", cpu_run<ScatterSignature>)
      .def("gather", cpu_run<GatherSignature>)
      .def("gather_gradients", cpu_run<GatherGradientsSignature>)
      .def("add_used", cpu_run<AddUsedSignature>)
      .def("fp8_cast", cpu_run<Fp8CastSignature>)
      .def("fp8_activation", cpu_run<Fp8ActivationSignature>)
      .def("fp8_widen", cpu_run<Fp8WidenSignature>)
      .def("streams_forward", cpu_run<StreamsForwardSignature>)
      .def("streams_backward", cpu_run<StreamsBackwardSignature>);

#if MEGADEEP_WITH_CUDA
  py::class_<cuda::Kernels>(module, "CudaKernels")
      .def(py::init<int>())
      .def("forward", cuda_forward)
      .def("backward", cuda_backward)
      .def("activation", cuda_run<ActivationSignature>)
      .def("affine", cuda_run<AffineSignature>)
      .def("rotary", cuda_run<RotarySignature>)
      .def("cross_entropy", cuda_run<CrossEntropySignature>)
      .def("route", cuda_run<RouteSignature>)
      .def("logits_gradient", cuda_run<LogitsGradientSignature>)
      .def("scatter", cuda_run<ScatterSignature>)
      .def("gather", cuda_run<GatherSignature>)
      .def("gather_gradients", cuda_run<GatherGradientsSignature>)
      .def("add_used", cuda_run<AddUsedSignature>)
      .def("fp8_cast", cuda_run<Fp8CastSignature>)
      .def("fp8_activation", cuda_run<Fp8ActivationSignature>)
      .def("streams_forward", cuda_run_in_workspace<StreamsForwardSignature>)
      .def("streams_backward", cuda_run_in_workspace<StreamsBackwardSignature>)
      .def("streams_workspace_floats", &cuda::Kernels::streams_workspace_floats)
      .def("workspace_floats", &cuda::Kernels::workspace_floats);
#endif
}
