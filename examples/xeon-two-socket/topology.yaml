# Mistral 7B on a CPU-only Xeon: a socket for each role, and KV through a tmpfs.
version: 1
name: xeon
model: mistralai/Mistral-7B-v0.3
platform: cpu
prefill: {socket: 0}
decode: {socket: 1}
transfer:
  connector: tmpfs
  tmpfs: {path: /mnt/kv-cache}
