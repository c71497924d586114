"""What IREE's runtimes let one dispatch take."""

MOST_BINDINGS = 16  # on CUDA and HIP; a CPU takes 32
MOST_NUMBERS = 32  # of 64 bits, as two constants each; a binding's offset is one of them
MOST_INPUTS = MOST_BINDINGS - 3  # beside the result, the scratch pool and a list of sizes
