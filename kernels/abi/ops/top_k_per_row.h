// TopKPerRow: the places of the K largest values in a window of each row. It serves
// TopKPerRowPrefill and TopKPerRowDecode.

#ifndef EXPERTD_KERNELS_ABI_OPS_TOP_K_PER_ROW_H_
#define EXPERTD_KERNELS_ABI_OPS_TOP_K_PER_ROW_H_

#include "kernels/abi/types.h"

// Values rank descending, then by place ascending; -0 equals +0, and a NaN is below
// -inf. The winners' places in the window come out ascending, then -1 up to K.
//
// A window starts at row_starts[r], or 0. It ends at row_ends[r], or has the length
// that seq_lens and next_n give as in Fp8PagedMqaLogits; a negative length is 0.
//
// A winner x becomes x + index_offsets[r], or with a table
// block_table[b, x / block_size] * block_size + x % block_size. There b is the
// request with cu_seq_lens[b] <= r < cu_seq_lens[b + 1], or r / next_n without them.
//
// Reported: a start outside [0, L]; an end or a length past the row or the table's
// row; cu_seq_lens that do not rise from 0 to R; an offset that takes a winner
// to 2^31; and a winner's block that is negative or whose slots pass 2^31.
typedef struct ExpertdTopKPerRowArgs {
  ExpertdTensor logits;         // [R, L] f32
  ExpertdTensor row_starts;     // [R] i32, optional
  ExpertdTensor row_ends;       // [R] i32, or else
  ExpertdTensor seq_lens;       // [R / next_n] or [R / next_n, next_n] i32
  ExpertdTensor index_offsets;  // [R] i32, optional
  ExpertdTensor block_table;    // [B, max blocks] i32, optional, without index_offsets
  ExpertdTensor cu_seq_lens;    // [B + 1] i32, optional, with block_table
  ExpertdTensor indices;        // out [R, K] i32
  ExpertdTensor raw_indices;    // out [R, K] i32, optional: x itself
  ExpertdStatusRecord* status;
  int64_t next_n;  // At least 1.
  int64_t block_size;
} ExpertdTopKPerRowArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_TOP_K_PER_ROW_H_
