// Lets the next kernel start, and only much later writes what that kernel reads.
extern "C" __global__ void copy_late(uint4* destination, const uint4* source, int count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 40000;) {
  }
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    destination[i] = source[i];
  }
}
