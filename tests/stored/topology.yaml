# Check it with `pdctl plan -t FILE`, and run it with `pdctl up -t FILE`.
version: 1
name: "model"
model: /srv/chat/model
platform: cpu

prefill:
  # cpus: "0"
  replicas: 1
  tensor_parallel: 1
  # kv_cache: 256MiB  # for each rank

decode:
  # cpus: "1"
  replicas: 1
  tensor_parallel: 1
  # kv_cache: 256MiB  # for each rank

engine:
  python: /srv/chat/engine/bin/python
  args:  # any vLLM flag; the comments show what pdctl chose
    # dtype: float32
    # max-model-len: 2048
    served-model-name: chat
    enable-auto-tool-choice: true
    tool-call-parser: hermes
    # reasoning-parser: NAME  # parts thinking from the answer; see vLLM's list for this model
    enable-lora: true
    max-loras: 8
    lora-modules: ["sql=/srv/chat/sql"]

# transfer: {connector: tmpfs}
proxy:
  # host: 127.0.0.1  # 0.0.0.0 serves other machines
  # port: 8000
  api_key_file: /srv/chat/keys  # one key a line, each with an optional name after a tab
  # tls_cert_file: tls.crt
  # tls_key_file: tls.key
  # allowed_origins: [http://localhost:3000]  # pages that may call it from a browser
