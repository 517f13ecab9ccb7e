#include "branches.h"

#include "attention.h"
#include "gelu.h"

namespace megadeep::cpu {

#if defined(MEGADEEP_AVX512)
const BranchKernels kAvx512Branches = {attention_scratch, attention, gelu};
#elif defined(MEGADEEP_AVX2)
const BranchKernels kAvx2Branches = {attention_scratch, attention, gelu};
#else
const BranchKernels kBaselineBranches = {attention_scratch, attention, gelu};
#endif

}  // namespace megadeep::cpu
