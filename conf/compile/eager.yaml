mode: eager
cpu_kernels: false
gpu_kernels: false
fused_products: false
cuda_graphs: false
background: false
