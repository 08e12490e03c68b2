# Added to compose.yaml, for an NVIDIA card. The host needs the NVIDIA Container Toolkit.

services:
  ragserve:
    build:
      args:
        DEVICE: cuda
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
