config:
  zero_optimization:
    stage: 2
    reduce_bucket_size: auto
