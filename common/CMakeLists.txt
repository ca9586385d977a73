# Headers that the daemon and the client share: the table of the ops' operands, a spinning wait,
# bulk tensors and their copies, starting a thread, and a check of the command line.
expertd_library(expertd_common)
