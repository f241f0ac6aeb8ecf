# A chat model as a team sets it up. Paths under `proxy` start at this file's folder.
version: 1
name: chat
model: Qwen/Qwen3-8B
engine:
  args:
    served-model-name: chat
    max-model-len: 16384
    enable-auto-tool-choice: true
    tool-call-parser: hermes
    reasoning-parser: qwen3
    enable-lora: true
    max-loras: 8
    # lora-modules: [sql=/srv/adapters/sql]
proxy:
  port: 8000
  api_key_file: keys.txt
  clients:
    default: {weight: 2}
    ci: {weight: 1, requests_per_minute: 60, max_active: 4}
  allowed_origins: [http://localhost:3000]
  # host: 0.0.0.0
  # tls_cert_file: tls.crt
  # tls_key_file: tls.key
