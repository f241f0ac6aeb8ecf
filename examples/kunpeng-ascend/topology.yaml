# Qwen3 8B on a Kunpeng 920 server's Ascend NPUs. `--set platform=cpu` takes its Arm cores instead.
version: 1
name: kunpeng
model: Qwen/Qwen3-8B
platform: ascend
