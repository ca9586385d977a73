# Turns a layer into a module's kernel launches. It knows nothing of the daemon, and the client
# links it too.
expertd_library(expertd_layer
  SOURCES cached_call.cc layer_memory.cc module.cc moe_layer.cc program.cc
  PUBLIC expertd_ops
  PRIVATE ${CMAKE_DL_LIBS})
