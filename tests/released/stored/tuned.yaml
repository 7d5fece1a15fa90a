# Written by kvtide tune.
# Asked: 1 sequences of 512 tokens in 1.0 GiB, at a KL of at most 0.01.
# The weights take 52.5 KiB and the process 250.0 MiB, which leaves 773.9 MiB for the pool.
# The exact cache fits: it needs 128.0 KiB.
version: 1
model: "llama"
max-model-len: 512
max-num-seqs: 1
kv-cache-memory-bytes: 811540480
kv-cache-dtype: "auto"
