# Headers that the daemon and the client share: the table of the ops' operands, a spinning wait,
# and bulk tensors and their copies.
expertd_library(expertd_common)
