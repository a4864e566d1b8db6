// values[i] = (negate ? -1 : 1) * values[i] * factor + 1
extern "C" __global__ void affine(bool negate, int count, float* values, double factor) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = (negate ? -1 : 1) * values[i] * factor + 1;
}
