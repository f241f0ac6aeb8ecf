# A model for coding agents. Paths under `proxy` start at this file's folder.
version: 1
name: chat
model: Qwen/Qwen3-Coder-30B-A3B-Instruct
engine:
  args:
    served-model-name: chat
    max-model-len: 65536
    enable-auto-tool-choice: true
    tool-call-parser: qwen3_coder
proxy:
  port: 8000
  api_key_file: keys.txt
  first_token_timeout: 1800  # a long prompt that is not cached takes minutes on CPUs
