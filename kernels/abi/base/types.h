// Plain C types that every part of the module interface shares.

#ifndef EXPERTD_KERNELS_ABI_BASE_TYPES_H_
#define EXPERTD_KERNELS_ABI_BASE_TYPES_H_

#include <stddef.h>
#include <stdint.h>

// The values are those of absl::StatusCode and of gRPC.
typedef enum ExpertdCode {
  EXPERTD_OK = 0,
  EXPERTD_INVALID_ARGUMENT = 3,
  EXPERTD_DEADLINE_EXCEEDED = 4,
  EXPERTD_RESOURCE_EXHAUSTED = 8,
  EXPERTD_UNIMPLEMENTED = 12,
  EXPERTD_INTERNAL = 13,
  EXPERTD_UNAVAILABLE = 14,
} ExpertdCode;

// Owned by the caller. A function that does not return EXPERTD_OK leaves the
// cause here, terminated by a zero byte.
typedef struct ExpertdError {
  char message[256];
} ExpertdError;

// The values are those of expertd.v1.DType.
typedef enum ExpertdDType {
  EXPERTD_ABSENT = 0,  // An optional tensor that was left out.
  EXPERTD_F32 = 1,
  EXPERTD_F16 = 2,
  EXPERTD_BF16 = 3,
  EXPERTD_I32 = 4,
  EXPERTD_U32 = 5,
  EXPERTD_I64 = 6,
  EXPERTD_U8 = 7,
  EXPERTD_BOOL = 8,          // One byte; anything but zero is true.
  EXPERTD_F8_E4M3FN = 9,     // Largest 448; quantised with F = 448.
  EXPERTD_F8_E4M3FNUZ = 10,  // Largest 240, and 0x80 is NaN; quantised with F = 224.
} ExpertdDType;

enum { EXPERTD_MAX_RANK = 4 };

// A borrowed view. In an op's arguments, `data` is addressable by the device
// and aligned to one element, no more; the last dimension is dense; the other
// strides are not negative, and those of an input may be zero.
typedef struct ExpertdTensor {
  void* data;
  ExpertdDType dtype;
  int32_t rank;
  int64_t shape[EXPERTD_MAX_RANK];
  int64_t strides[EXPERTD_MAX_RANK];  // In elements.
} ExpertdTensor;

// The tensors whose contents a kernel range-checks.
typedef enum ExpertdIndexTensor {
  EXPERTD_INDEX_TOPK_IDS = 0,
  EXPERTD_INDEX_EXPERT_MAP = 1,
  EXPERTD_INDEX_INPUT_IDS = 2,
  EXPERTD_INDEX_TID2EID = 3,
  EXPERTD_INDEX_INV_PERMUTED_IDX = 4,
  EXPERTD_INDEX_EXPERT_FIRST_TOKEN_OFFSET = 5,
  EXPERTD_INDEX_SLOT_MAPPING = 6,
  EXPERTD_INDEX_BLOCK_TABLE = 7,
  EXPERTD_INDEX_CU_SEQ_LENS = 8,
  EXPERTD_INDEX_ROW_STARTS = 9,
  EXPERTD_INDEX_ROW_ENDS = 10,
  EXPERTD_INDEX_SEQ_LENS = 11,
  EXPERTD_INDEX_INDEX_OFFSETS = 12,
  EXPERTD_INDEX_MAILBOX =
      13,  // No tensor: the value is why the mailbox of cached_call.h is closed.
} ExpertdIndexTensor;

// Where a kernel reports a bad index. The daemon owns the record, keeps it in
// host memory that the device can address, and sets every bit before a call.
//
// Word i holds the tensor in its top 8 bits, the row-major position in the next
// 40, and bits [16i, 16i + 16) of the value in the rest. A kernel lowers each
// word with an atomic minimum, so the lowest position wins, with all 64 bits of
// its value and without a lock.
typedef struct ExpertdStatusRecord {
  uint64_t words[4];
  // Unless all its bits are set, the address of a pinned uint32_t that a report also sets to 1,
  // ahead of any later signal. Only a module that has signals must do so.
  uint64_t failure_flag;
} ExpertdStatusRecord;

#endif  // EXPERTD_KERNELS_ABI_BASE_TYPES_H_
