version: 1
model: llama
served-model-name: [tiny, default]
api-key:
  - first-key
  - 0123
kv-tier: tier?size=64MiB
KV_Cache_Memory_Bytes: 1MiB  # any letter case, and underscores
max-model-len: 1k
no-kv-warming: true
enable-prefix-caching: yes
request-log: off
threads: 1
revision:
