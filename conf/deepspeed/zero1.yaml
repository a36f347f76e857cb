config:
  zero_optimization:
    stage: 1
    reduce_bucket_size: auto
