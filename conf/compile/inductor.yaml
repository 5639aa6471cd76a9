mode: inductor
cpu_kernels: true
