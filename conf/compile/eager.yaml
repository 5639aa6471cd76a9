mode: eager
cpu_kernels: false
gpu_kernels: false
cuda_graphs: false
background: false
