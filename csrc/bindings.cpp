// The module _megadeep_native. It takes addresses, not tensors, so one binary serves every PyTorch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "arguments.h"
#include "build_facts.h"  // written by setup.py
#include "cpu/kernels.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace megadeep;

namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void cpu_forward(const cpu::Kernels& kernels, const ProblemTuple& fields, const ForwardAddresses& addresses,
                 int threads) {
  const Problem problem = unpack(fields);
  kernels.forward(problem, unpack(problem, addresses), threads);
}

void cpu_backward(const cpu::Kernels& kernels, const ProblemTuple& fields, const BackwardAddresses& addresses,
                  int threads) {
  const Problem problem = unpack(fields);
  kernels.backward(problem, unpack(problem, addresses), threads);
}

#if MEGADEEP_WITH_CUDA
void cuda_forward(const cuda::Kernels& kernels, const ProblemTuple& fields, const ForwardAddresses& addresses,
                  uintptr_t stream) {
  const Problem problem = unpack(fields);
  kernels.forward(problem, unpack(problem, addresses), Address{stream});
}

void cuda_backward(const cuda::Kernels& kernels, const ProblemTuple& fields, const BackwardAddresses& addresses,
                   uintptr_t workspace, uintptr_t stream) {
  const Problem problem = unpack(fields);
  kernels.backward(problem, unpack(problem, addresses), Address{workspace}, Address{stream});
}
#endif

}  // namespace

PYBIND11_MODULE(_megadeep_native, module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.attr("OPENMP") = cpu::has_openmp();
  module.attr("OPENMP_MISSING") = MEGADEEP_OPENMP_MISSING;
  module.attr("CUDA_ARCHITECTURES") = MEGADEEP_CUDA_ARCHITECTURES;
  module.attr("CUDA_MISSING") = MEGADEEP_CUDA_MISSING;

  module.def("instruction_sets", cpu::instruction_sets);
  py::class_<cpu::Kernels>(module, "CpuKernels")
      .def(py::init<const std::string&>())
      .def("forward", cpu_forward, WithoutGil())
      .def("backward", cpu_backward, WithoutGil());

#if MEGADEEP_WITH_CUDA
  py::class_<cuda::Kernels>(module, "CudaKernels")
      .def(py::init<int>())
      .def("forward", cuda_forward, WithoutGil())
      .def("backward", cuda_backward, WithoutGil())
      .def("workspace_floats", &cuda::Kernels::workspace_floats);
#endif
}
