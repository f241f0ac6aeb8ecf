#!/bin/sh
# A completion, and a streamed chat answer. With no `model` in a request, vLLM takes the one that it serves.
set -eu

post() {
    curl --silent --show-error --fail --no-buffer "${OPENAI_BASE_URL:-http://127.0.0.1:8000/v1}/$1" \
        -H "Authorization: Bearer ${OPENAI_API_KEY:-unused}" -H 'Content-Type: application/json' -d "$2"
    echo
}

post completions '{"prompt": "The capital of France is", "max_tokens": 8}'
post chat/completions '{"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8, "stream": true}'
