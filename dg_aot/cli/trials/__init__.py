"""What `dg-aot verify` runs on a GPU.

Each family has a module of its name here. Its `wrong_kernels(device, names)` returns those whose
results are off, each with the first sign of it.
"""
