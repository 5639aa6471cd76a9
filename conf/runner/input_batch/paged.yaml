_target_: omnirun.parts.PagedInputBatch
context_buckets: null
short_span: null
