mode: inductor
cpu_kernels: true
fused_decoder: true
gpu_kernels: true
fused_products: false
cuda_graphs: true
background: false
