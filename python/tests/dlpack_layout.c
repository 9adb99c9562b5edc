// This compiles only if our declarations agree with DLPack's header, which is included before it.
#include "dlpack.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours)
#define FIELD(a, x, b, y) \
  SAME(offsetof(a, x), offsetof(b, y)); \
  SAME(sizeof ((a *)0)->x, sizeof ((b *)0)->y)

FIELD(dl_tensor, data, DLTensor, data);
FIELD(dl_tensor, device_type, DLTensor, device.device_type);
FIELD(dl_tensor, device_id, DLTensor, device.device_id);
FIELD(dl_tensor, ndim, DLTensor, ndim);
FIELD(dl_tensor, code, DLTensor, dtype.code);
FIELD(dl_tensor, bits, DLTensor, dtype.bits);
FIELD(dl_tensor, lanes, DLTensor, dtype.lanes);
FIELD(dl_tensor, shape, DLTensor, shape);
FIELD(dl_tensor, strides, DLTensor, strides);
FIELD(dl_tensor, byte_offset, DLTensor, byte_offset);

FIELD(dl_legacy, tensor, DLManagedTensor, dl_tensor);
FIELD(dl_legacy, context, DLManagedTensor, manager_ctx);
FIELD(dl_legacy, deleter, DLManagedTensor, deleter);

FIELD(dl_versioned, major, DLManagedTensorVersioned, version.major);
FIELD(dl_versioned, minor, DLManagedTensorVersioned, version.minor);
FIELD(dl_versioned, context, DLManagedTensorVersioned, manager_ctx);
FIELD(dl_versioned, deleter, DLManagedTensorVersioned, deleter);
FIELD(dl_versioned, flags, DLManagedTensorVersioned, flags);
FIELD(dl_versioned, tensor, DLManagedTensorVersioned, dl_tensor);

SAME(DL_CPU, kDLCPU);
SAME(DL_CUDA, kDLCUDA);
SAME(DL_CUDA_HOST, kDLCUDAHost);
SAME(DL_CUDA_MANAGED, kDLCUDAManaged);
SAME(DL_INT, kDLInt);
SAME(DL_UINT, kDLUInt);
SAME(DL_FLOAT, kDLFloat);
SAME(DL_BFLOAT, kDLBfloat);
SAME(DL_COMPLEX, kDLComplex);
SAME(DL_BOOL, kDLBool);
SAME(DL_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
SAME(DL_IS_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);
