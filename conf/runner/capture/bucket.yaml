_target_: omnirun.parts.BucketCapture
buckets: null
