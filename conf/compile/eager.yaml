mode: eager
cpu_kernels: false
fused_decoder: true
gpu_kernels: false
fused_products: false
cuda_graphs: false
background: false
