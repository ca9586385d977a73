expertd_library(expertd_cache
  SOURCES cpu_worker.cc dispatcher.cc expert_cache.cc fetcher.cc mailbox.cc policy.cc
          served_call.cc slots.cc split.cc
  PUBLIC expertd_engine expertd_memory
  PRIVATE expertd_common absl::strings spdlog::spdlog Threads::Threads)
