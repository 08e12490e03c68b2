# Added to compose.yaml, for an NVIDIA card. The host needs the NVIDIA Container Toolkit.

services:
  ragserve:
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple  # Its torch brings CUDA. The driver is the host's.
        MORE_PACKAGES: gcc libc6-dev python3-dev  # Triton compiles its launcher when it first runs.
    environment:
      RAGSERVE_DEVICE: cuda
      RAGSERVE_GPU_MEMORY: 90%
    ulimits:
      memlock: -1  # Pinned host memory, for copies to the GPU.
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
