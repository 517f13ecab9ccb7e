#include "branches.h"

#include "attention.h"
#include "linear.h"

namespace megadeep::cpu {

constexpr BranchKernels kThisBuild = {attention_scratch, attention, product_scratch, product};

#if defined(MEGADEEP_AVX512_BF16)
const BranchKernels kAvx512Bf16Branches = kThisBuild;
#elif defined(MEGADEEP_AVX512)
const BranchKernels kAvx512Branches = kThisBuild;
#elif defined(MEGADEEP_AVX2)
const BranchKernels kAvx2Branches = kThisBuild;
#else
const BranchKernels kBaselineBranches = kThisBuild;
#endif

}  // namespace megadeep::cpu
