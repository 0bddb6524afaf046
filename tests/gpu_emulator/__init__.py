"""A strict GPU on the CPU, for tests. It runs the LLVM IR that would become PTX.

Its clock counts accesses to memory, so its times are repeatable and mean nothing.
"""
