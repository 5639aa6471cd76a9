mode: eager
cpu_kernels: false
