#!/usr/bin/env bash
# Run the GPU tests and benchmarks. Requires fairveil with a CUDA extra and the test extra, and a
# GPU build of JAX. The largest runs need 45 GB of GPU memory.
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false
python=${PYTHON:-python3}

"$python" -c 'import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())'
"$python" -c 'import jax; assert jax.default_backend() == "gpu", "JAX does not use the GPU"'
"$python" -m pytest --quiet --numprocesses auto --maxprocesses 8 tests/simulation/test_gpu.py -m gpu
"$python" benchmarks/run.py --backend gpu --only round scale --agents 1e8 --largest 1e9
