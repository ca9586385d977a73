expertd_library(expertd_memory
  SOURCES account.cc lease.cc leases.cc ledger.cc lingering_pages.cc region.cc tickets.cc
          weight_access.cc
  PUBLIC expertd_device
  PRIVATE expertd_common absl::str_format absl::strings absl::time spdlog::spdlog Threads::Threads)
