// The table that a kernel module exports.
//
// A module is a shared library named libexpertd_<name>.so with one symbol,
// ExpertdGetModule. No function throws, aborts or prints. All may be called from
// any thread, and at once, but one stream is used by one thread at a time.
//
// Modules ship with the daemon, which loads only those that were built from the same interface.

#ifndef EXPERTD_KERNELS_ABI_MODULE_H_
#define EXPERTD_KERNELS_ABI_MODULE_H_

#include "kernels/abi/base/experts.h"
#include "kernels/abi/base/types.h"
#include "kernels/abi/ops/cached_call.h"
#include "kernels/abi/ops/fused_moe.h"
#include "kernels/abi/ops/indexer.h"
#include "kernels/abi/ops/mapped_call.h"
#include "kernels/abi/ops/project.h"
#include "kernels/abi/ops/route.h"
#include "kernels/abi/ops/sort.h"

// The ops that every module has, as X(enumerator, Name, name). Each takes an Expertd<Name>Args.
#define EXPERTD_OPS(X)                         \
  X(EXPERTD_OP_ROUTE, Route, route)            \
  X(EXPERTD_OP_PROJECT, Project, project)      \
  X(EXPERTD_OP_FUSED_MOE, FusedMoe, fused_moe) \
  EXPERTD_SORT_OPS(X)                          \
  EXPERTD_INDEXER_OPS(X)

#define EXPERTD_ENUMERATOR(enumerator, Name, name) enumerator,
typedef enum ExpertdOp {
  EXPERTD_OPS(EXPERTD_ENUMERATOR)  // Numbered from 0.
  EXPERTD_OP_ROUTER,               // Optional: see kernels/abi/ops/router.h.
} ExpertdOp;
#undef EXPERTD_ENUMERATOR

typedef struct ExpertdDevice ExpertdDevice;
typedef struct ExpertdStream ExpertdStream;
typedef struct ExpertdGraph ExpertdGraph;

typedef struct ExpertdDeviceOptions {
  int32_t threads;  // Of a CPU device; 0 for one on each processor of the affinity mask.
  // The newest instruction set to use, in the module's own words ("avx2",
  // "sm_80"), or null for no cap. Borrowed for the call.
  const char* max_isa;
  // How long a CPU device's idle threads look for work before they sleep; 0 for a moment.
  int32_t spin_us;
} ExpertdDeviceOptions;

typedef struct ExpertdDeviceInfo {
  char description[128];
  char isa[32];
  uint8_t uuid[16];  // Names a GPU across processes; zeros for a CPU.
  uint64_t total_bytes;
  uint64_t free_bytes;
  int32_t compute_units;  // A CPU's threads, or a GPU's multiprocessors.
  uint8_t host_memory;    // The device's memory is the host's.
  uint8_t can_export;     // `allocate` can return a descriptor.
  uint8_t time_sliced;    // Known to take turns with other processes: an NVIDIA GPU without MPS.
} ExpertdDeviceInfo;

typedef struct ExpertdAllocation {
  void* data;      // Aligned to 256 bytes; the contents are unspecified.
  uint64_t bytes;  // At least what was asked for.
  int32_t fd;      // Owned by the allocation; -1 unless it was exported.
} ExpertdAllocation;

// `rows` runs of `row_bytes`, between the device's memory and itself or the
// host's. With more than one row, both pitches are at least row_bytes.
typedef struct ExpertdCopy {
  void* to;
  const void* from;
  uint64_t row_bytes;
  uint64_t rows;
  uint64_t to_pitch;
  uint64_t from_pitch;
} ExpertdCopy;

enum { EXPERTD_MAX_COMPLETION_FLAGS = 16 };

// Words of pinned host memory that a stream sets to `value`.
typedef struct ExpertdSignal {
  // Set once other processes' work on the device can see what the stream has written.
  uint32_t* flags[EXPERTD_MAX_COMPLETION_FLAGS];
  int32_t flag_count;
  uint32_t value;
  uint32_t* done;  // Set after the flags, once the host can see it all too.
  // Unless it is 0, a module may first set the flags to this, once all the work before them has its
  // place on the device. A kernel that spins on a flag from then on cannot hold that work up.
  uint32_t early_value;
} ExpertdSignal;

// Lets the owner of a stream pause and stop long launches. A launch on a stream that has a pacer
// may block, and calls `pause` from its own thread at points where the device could do other work:
// a GPU's before each grid, and the CPU's between tasks, once `due` says so.
typedef struct ExpertdPacer {
  void* context;
  // Whether to reach a pause point soon. Any thread may ask.
  int (*due)(void* context);
  // It may block, and may call `record` and `wait` on the stream. Unless it returns 0, the launch
  // enqueues nothing more, and fails.
  int (*pause)(void* context);
} ExpertdPacer;

// To what a FusedMoe kernel quantises x, and h once that is rounded to x's dtype. docs/ops.md
// defines each.
typedef enum ExpertdQuantising {
  EXPERTD_QUANTISES_NOTHING = 0,
  EXPERTD_QUANTISES_TO_FP8 = 1,
  EXPERTD_QUANTISES_TO_INT8 = 2,
} ExpertdQuantising;

// One way to run an op. `args` has passed the op's check in kernels/ops and has
// at least one token. `supports` and `scratch_bytes` read no tensor, and their
// answers hold for any data pointers, which may still be null.
typedef struct ExpertdKernel {
  const char* name;
  // EXPERTD_OK if it gives the right result, however slowly. Otherwise the reason and a code:
  // EXPERTD_UNAVAILABLE if the device, as it was opened, does not run this kernel, and
  // EXPERTD_UNIMPLEMENTED if it cannot take the arguments.
  ExpertdCode (*supports)(const ExpertdDevice* device, const void* args, ExpertdError* reason);
  // Enough for these arguments, and for the same with fewer tokens.
  uint64_t (*scratch_bytes)(const ExpertdDevice* device, const void* args);
  // Only enqueues: it allocates no device memory, waits only for a pacer, and on a GPU can
  // be captured in a graph. `args` is borrowed for the call, and what its tensors
  // point to until the work is done. `scratch` is device memory aligned to 256
  // bytes that may hold anything; the stream's next launch may be given it too.
  ExpertdCode (*launch)(ExpertdStream* stream, const void* args, void* scratch,
                        ExpertdError* error);
  uint8_t quantises_activations;  // An ExpertdQuantising.
  // FusedMoe. Kernels of one class give a token the same bits, whichever of them runs it and
  // whatever else is in the launch. So calls whose own kernels have the same class may be merged
  // into a launch of any kernel of that class. 0 for a kernel whose calls are never merged.
  uint8_t merge_class;
  // Optional, for arguments that it supports: 0 if a kernel later in the op's list is faster at
  // this size. Like `supports`, it reads no tensor.
  int (*preferred)(const ExpertdDevice* device, const void* args);
} ExpertdKernel;

// For weights in memory that processes share. The daemon stores them, and frontends that load the
// same module launch its kernels on them.
typedef struct ExpertdSharing {
  // Maps a whole exported allocation, for reading only. It lasts until it is unmapped, whatever
  // becomes of its maker. `fd` is borrowed for the call.
  ExpertdCode (*map_memory)(ExpertdDevice* device, int32_t fd, uint64_t bytes, void** data,
                            ExpertdError* error);
  // No work may be using it.
  void (*unmap_memory)(ExpertdDevice* device, void* data, uint64_t bytes);

  // The caller's own stream, by its vendor's handle. It takes launches and copies, and may be
  // capturing a graph.
  ExpertdStream* (*borrow_stream)(ExpertdDevice* device, void* native);
  void (*return_stream)(ExpertdStream* stream);
  // These only enqueue. The first sets every bit of a record in device memory. The second follows
  // at least one of the call's launches, and two if the call makes its own ids.
  ExpertdCode (*begin_call)(ExpertdStream* stream, ExpertdStatusRecord* record,
                            ExpertdError* error);
  ExpertdCode (*end_call)(ExpertdStream* stream, const ExpertdCallEnd* end, ExpertdError* error);
  // These only enqueue too. The first waits for a round of a call on cached experts, and for round
  // 0 also asks for the call. The second follows the last round's launch.
  ExpertdCode (*begin_round)(ExpertdStream* stream, const ExpertdCachedCall* call, int32_t round,
                             ExpertdError* error);
  ExpertdCode (*end_rounds)(ExpertdStream* stream, const ExpertdCachedCall* call,
                            ExpertdError* error);
} ExpertdSharing;

// For one call that runs on several of the module's devices at once.
typedef struct ExpertdPeers {
  // Before `device` sends to `peer`. `direct` receives whether it can write the peer's memory
  // itself. Otherwise its copies pass through the host.
  ExpertdCode (*connect)(ExpertdDevice* device, ExpertdDevice* peer, int32_t* direct,
                         ExpertdError* error);
  // The others only enqueue, and can be captured in a graph.
  // Copies from the stream's device to memory of its peers' that was not exported. No copy is
  // empty. `direct` says that `connect` gave that for all those peers.
  ExpertdCode (*send)(ExpertdStream* stream, const ExpertdCopy* copies, int32_t count,
                      int32_t direct, ExpertdError* error);
  // The stream's later work waits for what `other`, of any device, has been given so far. If
  // `other` is capturing a graph, the stream's work goes there too, until `other` has followed it.
  ExpertdCode (*follow)(ExpertdStream* stream, ExpertdStream* other, ExpertdError* error);
} ExpertdPeers;

typedef struct ExpertdModule {
  uint64_t abi_hash;  // EXPERTD_ABI_HASH, derived from this folder and kernels/layer.
  const char* name;   // "cpu", "cuda"

  // EXPERTD_UNAVAILABLE and the reason where there is no driver.
  ExpertdCode (*count_devices)(int32_t* count, ExpertdError* error);
  // Also loads every kernel. On success, `error` may name a fault that it has worked around.
  ExpertdCode (*open_device)(int32_t index, const ExpertdDeviceOptions* options,
                             ExpertdDevice** device, ExpertdError* error);
  // After everything that was made from the device has been destroyed.
  void (*close_device)(ExpertdDevice* device);
  ExpertdCode (*describe_device)(ExpertdDevice* device, ExpertdDeviceInfo* info,
                                 ExpertdError* error);

  ExpertdCode (*allocate)(ExpertdDevice* device, uint64_t bytes, int32_t exported,
                          ExpertdAllocation* allocation, ExpertdError* error);
  void (*release)(ExpertdDevice* device, const ExpertdAllocation* allocation);
  // Makes whole pages of host memory addressable by the device, at the same address.
  ExpertdCode (*pin)(ExpertdDevice* device, void* data, uint64_t bytes, ExpertdError* error);
  void (*unpin)(ExpertdDevice* device, void* data);

  // Work on a stream runs in order.
  ExpertdCode (*create_stream)(ExpertdDevice* device, ExpertdStream** stream, ExpertdError* error);
  // Waits for the stream's work.
  void (*destroy_stream)(ExpertdStream* stream);
  // For a stream without work. The pacer is copied.
  void (*pace)(ExpertdStream* stream, const ExpertdPacer* pacer);
  // The vendor's own handle, such as a cudaStream_t, or null.
  void* (*native_stream)(ExpertdStream* stream);
  // May wait, if one side is host memory that is not pinned.
  ExpertdCode (*copy)(ExpertdStream* stream, const ExpertdCopy* copy, ExpertdError* error);
  ExpertdCode (*fill)(ExpertdStream* stream, void* data, uint8_t value, uint64_t bytes,
                      ExpertdError* error);
  // A token for the work enqueued so far. It needs no releasing.
  ExpertdCode (*record)(ExpertdStream* stream, uint64_t* token, ExpertdError* error);
  // EXPERTD_OK once that work is done and the host can see its writes, or
  // EXPERTD_DEADLINE_EXCEEDED. A timeout of 0 polls.
  ExpertdCode (*wait)(ExpertdStream* stream, uint64_t token, uint64_t timeout_ns,
                      ExpertdError* error);

  // `bytes` receives the device memory that the weights take, which stay in their format.
  ExpertdCode (*create_experts)(ExpertdDevice* device, const ExpertdExpertsSpec* spec,
                                ExpertdExperts** experts, uint64_t* bytes, ExpertdError* error);
  // Weights whose images (base/image.h) lie in borrowed memory, whose contents stay as they are.
  // Over null memory they serve only to choose kernels. Their dtype has 16 bits.
  ExpertdCode (*place_experts)(ExpertdDevice* device, const ExpertdExpertsSpec* spec, void* memory,
                               ExpertdExperts** experts, ExpertdError* error);
  // Repacks one expert, and returns when it is in place. Each is stored once, before the weights
  // are used. Only placed experts may be stored by several threads at once.
  ExpertdCode (*store_expert)(ExpertdExperts* experts, int64_t index,
                              const ExpertdExpertSource* source, ExpertdError* error);
  void (*destroy_experts)(ExpertdExperts* experts);

  // The op's kernels, ending in null; an unknown op has none. Static. A call takes the first that
  // supports it and is preferred, or if none is preferred, the first that supports it.
  const ExpertdKernel* const* (*kernels)(ExpertdOp op);

  const ExpertdSharing* sharing;  // Optional.
  const ExpertdPeers* peers;      // Optional.

  // The rest is optional, all or none.
  // Only enqueues. A device that has failed never signals: `wait` tells of that.
  ExpertdCode (*signal)(ExpertdStream* stream, const ExpertdSignal* signal, ExpertdError* error);
  // The launches, fills and signals between these two do not run, but become a graph. The capture
  // ends even if end_graph fails. A launch_graph that fails after it has begun is UNAVAILABLE.
  ExpertdCode (*begin_graph)(ExpertdStream* stream, ExpertdError* error);
  ExpertdCode (*end_graph)(ExpertdStream* stream, ExpertdGraph** graph, ExpertdError* error);
  ExpertdCode (*launch_graph)(ExpertdStream* stream, ExpertdGraph* graph, ExpertdError* error);
  void (*destroy_graph)(ExpertdGraph* graph);
} ExpertdModule;

#ifdef __cplusplus
extern "C" {
#endif

// Never null. The table is static.
__attribute__((visibility("default"))) const ExpertdModule* ExpertdGetModule(void);

#ifdef __cplusplus
}
#endif

#endif  // EXPERTD_KERNELS_ABI_MODULE_H_
