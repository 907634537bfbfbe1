"""The one front end for users' functions: Python bytecode to LLVM, for the GPU or the CPU."""
