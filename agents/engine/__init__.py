"""Backends that compile the round's kernel for the CPU or the GPU, and launch it."""
