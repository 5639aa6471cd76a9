mode: inductor
cpu_kernels: true
gpu_kernels: true
cuda_graphs: true
background: false
