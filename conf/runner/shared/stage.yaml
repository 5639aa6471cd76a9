# A stage follows the top-level keys unless it is given its own.
device: ${device}
compile:
  mode: ${compile.mode}
  cpu_kernels: ${compile.cpu_kernels}
  fused_decoder: ${compile.fused_decoder}
  gpu_kernels: ${compile.gpu_kernels}
  fused_products: ${compile.fused_products}
  cuda_graphs: ${compile.cuda_graphs}
  background: ${compile.background}
scheduler:
  max_batch: ${scheduler.max_batch}
  max_step_tokens: ${scheduler.max_step_tokens}
  max_encoder_tokens: ${scheduler.max_encoder_tokens}
  overlap: ${scheduler.overlap}
cache:
  block_size: ${cache.block_size}
  num_blocks: ${cache.num_blocks}
  memory_fraction: ${cache.memory_fraction}
  prefix: ${cache.prefix}
  prefix_mb: ${cache.prefix_mb}
  encoder_tokens: ${cache.encoder_tokens}
