// Early returns on failure.

#ifndef EXPERTD_CLIENT_CPP_BASE_MACROS_H_
#define EXPERTD_CLIENT_CPP_BASE_MACROS_H_

#include <utility>

#include "absl/status/status.h"

#define EXPERTD_CLIENT_TRY(expression)                                \
  do {                                                                \
    if (absl::Status tried = (expression); !tried.ok()) return tried; \
  } while (false)

// `target` has been declared.
#define EXPERTD_CLIENT_ASSIGN(target, ...)        \
  do {                                            \
    auto assigned = __VA_ARGS__;                  \
    if (!assigned.ok()) return assigned.status(); \
    (target) = *std::move(assigned);              \
  } while (false)

#endif  // EXPERTD_CLIENT_CPP_BASE_MACROS_H_
