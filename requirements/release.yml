# What `make release-check` needs beside test.txt. From conda-forge, since PyPI's PyTorch brings gigabytes of CUDA.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - ccache
  - pytorch-cpu=2.13
