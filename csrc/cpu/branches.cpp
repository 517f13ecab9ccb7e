#include "branches.h"

#include "attention.h"
#include "gelu.h"
#include "linear.h"

namespace megadeep::cpu {

#if defined(MEGADEEP_AVX512)
const BranchKernels kAvx512Branches = {attention_scratch, attention, gelu, product};
#elif defined(MEGADEEP_AVX2)
const BranchKernels kAvx2Branches = {attention_scratch, attention, gelu, product};
#else
const BranchKernels kBaselineBranches = {attention_scratch, attention, gelu, product};
#endif

}  // namespace megadeep::cpu
