# Turns a layer into kernel launches. It knows nothing of the daemon, so a client can link it.
expertd_library(expertd_layer SOURCES moe_layer.cc PUBLIC expertd_ops)
