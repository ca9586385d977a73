// Passing errors up.

#ifndef EXPERTD_SERVICE_BASE_STATUS_H_
#define EXPERTD_SERVICE_BASE_STATUS_H_

#include <utility>

#include "absl/status/status.h"

#define EXPERTD_RETURN_IF_ERROR(status) \
  if (absl::Status failure = (status); !failure.ok()) return failure

#define EXPERTD_JOIN_(a, b) a##b
#define EXPERTD_JOIN(a, b) EXPERTD_JOIN_(a, b)
#define EXPERTD_ASSIGN_OR_RETURN(target, ...)                                                 \
  auto EXPERTD_JOIN(result_, __LINE__) = __VA_ARGS__;                                         \
  if (!EXPERTD_JOIN(result_, __LINE__).ok()) return EXPERTD_JOIN(result_, __LINE__).status(); \
  target = *std::move(EXPERTD_JOIN(result_, __LINE__))

#endif  // EXPERTD_SERVICE_BASE_STATUS_H_
