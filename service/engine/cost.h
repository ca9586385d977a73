// How long a step may take, judged by its shapes alone.

#ifndef EXPERTD_SERVICE_ENGINE_COST_H_
#define EXPERTD_SERVICE_ENGINE_COST_H_

#include <chrono>
#include <cstdint>

#include "kernels/ops/step.h"
#include "service/device/device.h"
#include "service/scheduler/job.h"

namespace expertd::service {

using Seconds = std::chrono::duration<double>;

// All assume the slowest kernels of a device of this size, so real times are mostly a tenth.
// They only decide whether a call gets the means to pause, which costs it tens of microseconds.
SlowestTime TimeOf(const ops::Step& step, const Device& device);
// Of tensors that are read or written once; `staged` ones cross to the device too.
Seconds TimeToMove(uint64_t bytes, bool staged, const Device& device);
// Of jobs that run as one batch.
Seconds TimeOf(const Jobs& jobs, const Device& device);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_COST_H_
