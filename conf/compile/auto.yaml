mode: auto
cpu_kernels: true
