# An embedding model, beside the chat model.
version: 1
name: embed
model: sentence-transformers/all-MiniLM-L6-v2
platform: cpu
unified: {}
engine:
  args: {served-model-name: embed}
proxy:
  port: 8001
  api_key_file: keys.txt
