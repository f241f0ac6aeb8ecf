source: vLLM's entry points and configuration, huggingface_hub, pdctl itself, and public reports.
rules:
  - id: port-taken
    summary: The port {port|that it asked for} is taken
    match:
      - '(?:\(''[\w.:]*'', (?P<port>\d+)\): )?Address already in use|EADDRINUSE|port is already allocated'
    cause: Another program listens there, often an earlier engine whose API server was killed.
    fix: See what holds it, and end that or choose another port.
    commands:
      - ss -ltnp

  - id: address-not-local
    summary: vLLM is told to use an address or an interface that this host lacks
    match:
      - 'Cannot assign requested address \(addr|\[Errno 99\] Cannot assign|Unable to find address for: \w+|Gloo connectFullMesh failed'
      - 'ss1\.ss_family == ss2\.ss_family|no socket interface found'
    explains: [nccl-failed]
    cause: >-
      VLLM_HOST_IP, `--host` or GLOO_SOCKET_IFNAME names another machine's, or the host name resolves to an
      address that peers can't use.
    fix: Set them to one of this host's own.
    commands:
      - ip -brief address

  - id: leftover-engines
    severity: warning
    summary: Engine processes outlived their server
    cause: Killing vLLM's API server leaves its engine core and workers running, with their memory and ports.
    fix: End them, if they are not wanted.
    commands:
      - kill {pids}

  - id: model-gated
    summary: The model is gated
    match:
      - 'GatedRepoError|Cannot access gated repo|trying to access a gated repo|is restricted\. You must'
    explains: [model-not-found]
    cause: Its owner requires you to accept a licence, and to download with a token.
    fix: Accept the licence on the model's page, and set HF_TOKEN to a token of that account.

  - id: hub-unreachable
    summary: The model is not in the cache, and the hub can't be reached
    match:
      - 'couldn''t connect to ''https?://|LocalEntryNotFoundError|OfflineModeIsEnabled|host=''huggingface\.co''.{0,100}Max retries'
      - 'CERTIFICATE_VERIFY_FAILED.{0,300}huggingface|huggingface.{0,300}CERTIFICATE_VERIFY_FAILED|Too Many Requests for url|error downloading or loading vocab file'
    explains: [model-not-found, host-name-unknown]
    cause: There is no network, a proxy is needed, or HF_HUB_OFFLINE is set.
    fix: Download the model elsewhere and give its folder, or set HTTPS_PROXY or HF_ENDPOINT.
    cases:
      - needs:
          - 'Too Many Requests for url'
        summary: The hub limits the rate of requests
        cause: Too many came from this address.
        fix: Set HF_TOKEN, or download once and set HF_HUB_OFFLINE=1.
      - needs:
          - 'loading vocab file'
        summary: gpt-oss's tokenizer files can't be downloaded
        cause: openai_harmony fetches them at start, apart from the model.
        fix: Download them elsewhere, and name their folder in TIKTOKEN_ENCODINGS_BASE.
      - needs:
          - 'CERTIFICATE_VERIFY_FAILED'
        cause: A proxy presents a certificate that this Python does not trust.
        fix: Name its CA file in SSL_CERT_FILE and REQUESTS_CA_BUNDLE.

  - id: model-not-found
    summary: The model can't be found
    match:
      - 'RepositoryNotFoundError|is not a local folder and is not a valid model identifier|Invalid repository ID or local directory|Error: Repo id must be in the form|does not appear to have a file named|Cannot find any model weights|Could not detect config format|RevisionNotFoundError'
      - 'Can''t load (?:tokenizer|the configuration|image processor) (?:for|of) ''|No supported config format found|Should have a .model_type. key'
    cause: >-
      The name is misspelt or private, or the folder is not mounted here, or lacks config.json or the
      weights.
    fix: Check the name or the path from where vLLM runs. A private model needs HF_TOKEN.

  - id: model-files-damaged
    summary: The model's files are damaged
    match:
      - 'SafetensorError|Error while deserializing header|PytorchStreamReader failed'
      - 'Weight files referenced in index but missing'
    cause: A download was cut short, or the files are Git LFS pointers.
    fix: Download the model again.

  - id: model-unsupported
    summary: This vLLM does not support the model
    match:
      - 'Model architectures? .{0,200}(?:are not supported for now|was supported in vLLM until)|Transformers does not recognize this architecture|has no vLLM implementation'
      - 'quantization is currently not supported in|Unknown quantization method'
    cause: >-
      The architecture or the quantisation is newer than this vLLM or transformers, was dropped from it, or
      is not offered on this platform.
    fix: Upgrade vLLM and transformers, or choose a model from vLLM's list of supported ones.

  - id: old-cpu-worker
    summary: This old release's CPU worker does not support this use
    match:
      - 'ModelInputForCPU\w*\.__init__\(\) got an unexpected keyword'
    cause: >-
      It was given input that it can't take, probably for a Vision (encoder-decoder) model. vLLM's pull
      request 9089 was named as the remedy.
    fix: >-
      Upgrade vLLM, and use a text model, such as Llama 3.2 1B or 3B: vLLM dropped Llama 3.2 Vision after
      0.10.2.
    commands:
      - pdctl install --platform cpu

  - id: flag-rejected
    summary: vLLM rejects a flag
    match:
      - 'error: (?:unrecognized arguments|argument \S+|ambiguous option|the following arguments are required)[: ]'
      - 'invalid (?:tool call|reasoning) parser|TypeError: Error: --\S+ requires'
    cause: >-
      Flags come and go between releases, and this one is misspelt, has a wrong value, or is not in vLLM
      {vllm|as installed}.
    fix: Correct or remove it (`args` in a topology). `vllm serve --help=all` lists this release's flags.
    cases:
      - needs:
          - 'unrecognized arguments: .{0,200}--kv-transfer-config'
        summary: This vLLM is too old for --kv-transfer-config
        cause: Releases up to 0.6.4 do not have it.
        fix: Upgrade vLLM.

  - id: heads-do-not-divide
    summary: The model can't be split over this many ranks
    match:
      - 'attention heads \(\d+\) must be divisible by tensor parallel size'
      - 'size is not aligned with the quantized|is not divisible by (?:min_thread_[kn]|weight quantization block|group_size)|AssertionError: \d+ is not divisible by \d+'
    cause: Each rank takes a whole number of attention heads, and of a quantised weight's groups or blocks.
    fix: >-
      Choose a smaller tensor-parallel size that divides them, or use pipeline stages, expert parallelism or
      replicas.

  - id: too-many-open-files
    summary: The process may not open more files
    match:
      - 'Too many open files'
    cause: Each connection and each shared buffer takes a descriptor.
    fix: Raise the limit.
    commands:
      - ulimit -n 65535

  - id: disk-full
    kind: symptom
    summary: A filesystem is full
    match:
      - 'No space left on device|Disk quota exceeded'
    cause: It may be the model cache, the temporary folder or /dev/shm.
    fix: Free space there, or move it with HF_HOME or TMPDIR.
    commands:
      - df -h ~/.cache /tmp /dev/shm

  - id: request-rejected
    severity: info
    summary: The server rejected a request
    match:
      - 'This model''s maximum context length is|prompt \(length \d+\) is longer than the maximum|The model `[^`]*` does not exist|default chat template is no longer allowed|VLLMValidationError'
    cause: The fault is in that request, and the server goes on.
    fix: Correct the request.

  - id: model-inspection-failed
    kind: wrapper
    summary: vLLM's trial import of the model failed, and the cause is not in this text
    match:
      - 'failed to be inspected|Error in inspecting model architecture|Error raised in subprocess|vllm\.model_executor\.models\.registry''\]'' returned non-zero'
    explains: [subprocess-failed]
    cause: >-
      vLLM imports the model's code in a subprocess. A failure there is nearly always a broken package, and
      not the model.
    fix: Give doctor the whole log, or run `pdctl doctor` on that machine.

  - id: segmentation-fault
    heading: true
    kind: symptom
    summary: A process crashed in native code
    match:
      - 'Segmentation fault|Segfault encountered|\bSIGSEGV\b|exit(?:ed with)? ?(?:code|status)[:= ]+(?:139|-11)\b'
    cause: Doctor can't tell why from this.
    fix: >-
      Run `pdctl doctor` on that machine, and start again with PYTHONFAULTHANDLER=1 to see where it happens.
    cases:
      - shape: [foreign]
        summary: A process crashed in the native code of {package}
        cause: Doctor can't tell why. Often it was built for another torch, library or CPU than this one.
        fix: Try another build of {package}, or remove it if it is not used. {about_package|}

  - id: engine-died
    kind: consequence
    summary: The engine died, and the cause is not in this text
    reports_death: true
    match:
      - 'Dumping (?:input data|scheduler)|Invocation of \w+ method failed|Error executing method|AsyncLLM output_handler failed'
      - 'CancelledError|ExceptionGroup: unhandled errors|Exception in ASGI application|ERR99999|KeyboardInterrupt: |RuntimeError: cancelled|RayTaskError.{0,60}ray::'
    cause: >-
      These messages only report that another process failed. Its own error comes earlier, or it was killed
      without one, as for lack of memory.
    fix: >-
      Give doctor the whole log, from the start. If it holds no earlier error, look for an OOM kill in
      `dmesg`.

  - id: unknown-error
    probe: versions {suspect|}
    kind: symptom
    summary: '{package|The run} failed{part|}: {message}'
    cause: Doctor does not know why. It is the first real error, and later ones often only follow from it.
    fix: >-
      {about_part|}{about_package|Search vLLM's issues for the message.}
      `pdctl doctor --report` writes a report to attach.
    cases:
      - shape: [reason]
        summary: '{outcome|A tool or a library failed}: {message}'
        cause: That message is the failing program's own reason. The errors round it only pass it on.
        fix: >-
          Correct what it names. {otherwise|If it does not say enough, search for its words.} {about_package|}
        probe: ''
      - shape: [importing, foreign]
        summary: '{package} fails as it is imported: {message}'
        cause: >-
          No request or model is involved yet. Most often it was made for another vLLM, torch, Python or
          platform than this one.
        fix: Install its release for this set-up, or remove it if it is not used. {about_package|}
        probe: import {imported|vllm}
      - shape: [explained]
        cause: '{package|The code} checks for this on purpose, and its message gives the reason.'
        fix: Correct what the message names. {about_part|}{about_package|}
        probe: ''
      - shape: [slip, foreign]
        cause: >-
          The fault is in {package}: it met something that it was not written for, such as another release of
          vLLM, or this model or setting. Doctor can't tell which.
        fix: Check that its release is the one for this vLLM. {about_part|}{about_package|}
      - shape: [slip]
        cause: >-
          No check raised this on purpose: it is a bug in {package}, or a set-up that it does not handle.
          {usual_cause|Doctor can't tell which.}
        fix: >-
          {about_part|}Try another release. {about_package|}
          `pdctl doctor --report` writes a report to attach.

  - id: output-garbage
    kind: symptom
    summary: The server answered, but with garbage
    cause: >-
      Doctor can't tell why from this. The model's numbers became NaN, as with float16 for a bfloat16 model or
      a faulty quantised kernel; or the KV that it read was wrong.
    fix: >-
      Send the same prompt to one engine with no connector, no quantisation of weights or KV, the model's own
      dtype and `--enforce-eager`. Then put them back one at a time.

  - id: requests-fail
    kind: wrapper
    severity: warning
    summary: The server answered requests with an error, and the cause is not in this text
    match:
      - '"POST \S+ HTTP/[\d.]+" 5\d\d'
    cause: A 5xx status is the server's own failure, or that of an engine behind it.
    fix: Read the response's body, and give doctor the log of each engine.

  - id: no-engine
    summary: No working vLLM environment was found
    cause: pdctl looks at --python, PDCTL_PYTHON, its own install, and PATH.
    fix: >-
      {advice}

  - id: topology-impossible
    summary: The topology can't run on this machine
    cause: The planner refuses it.
    fix: >-
      {advice|Change the topology.}

  - id: topology-warning
    severity: warning
    summary: The plan has warnings
    cause: The topology runs here, but not quite as it is written.
    fix: >-
      `pdctl plan` gives the reason for each choice.

  - id: instance-down
    summary: >-
      {instance} of the deployment {name} is down
    cause: It failed, and the supervisor has not got it back.
    fix: Diagnose its log.
    commands:
      - pdctl doctor {log}

  - id: kv-not-moving
    summary: The deployment {name} serves without moving KV
    cause: Its canary proved no transfer, so decode computes prompts itself.
    fix: Look for the connector's error in the engines' logs.
    commands:
      - pdctl logs {name}

  - id: kv-loads-failing
    severity: warning
    summary: Some KV transfers of the deployment {name} failed
    cause: Decode computed those prompts again. Prefill restarted, or leases ran out under load.
    fix: Look for the connector's error in the engines' logs.
    commands:
      - pdctl logs {name}

  - id: kv-moving
    severity: info
    summary: KV is moving
    cause: A canary went through prefill and decode, and the connector counted its bytes.
    fix: Nothing to do.

  - id: setting-refused
    kind: symptom
    summary: '{package|vLLM} refuses this model or setting: {message}'
    mentions:
      - '(?:ValueError|NotImplementedError|AssertionError|RuntimeError|Value error,).{0,200}(?:not (?:yet |currently )?(?:supported|compatible)|(?:does not|doesn''t|only) (?:yet )?support|incompatible with|cannot be (?:used|enabled) with|is only supported)'
      - '(?:ValueError:|Value error,).{0,80}(?:--[a-z]+-|max_\w+).{0,120}(?:must be|is (?:larger|greater|smaller) than|requires)'
    cause: It checks for this combination of model, platform and flags on purpose.
    fix: Do what the message asks, or leave out what it names. A later release may support it.

  - id: shutdown-noise
    severity: info
    summary: Errors were logged, but only outside the work
    cause: >-
      The server had been told to stop, or the script had finished. Its processes end in no fixed order, and
      each reports that another is gone. Or the error is from a destructor, or the thread for usage statistics.
    fix: >-
      Nothing to do. If nobody meant to stop it, find what sent the signal, such as a liveness probe or a
      scheduler.

  - id: engine-hangs
    kind: symptom
    summary: The engine holds requests, and makes no progress
    explains: [shm-broadcast-waits]
    cause: >-
      No token was computed while requests were in the engine. A worker is stuck: in a collective that another
      rank never joined, in a kernel, or in a compilation. On a CPU, one long step can look the same for a
      minute.
    fix: >-
      See where each worker is with `py-spy dump --pid PID`, and restart the engine. Try `--enforce-eager`.
    cases:
      - needs:
          - 'Running: 0 reqs.{0,30}(?:Waiting|Pending): [1-9]'
        unless:
          - 'generation throughput: 0\.0 tokens/s, Running: [1-9]'
        summary: Requests wait, and the engine never starts them
        cause: >-
          Nothing runs, so the scheduler finds no room for the first waiting request, or that request waits
          for a grammar or an adapter.
        fix: >-
          Restart the engine. Give the KV cache more memory, or lower `--max-model-len`, so that the longest
          prompt fits.

  - id: start-hangs
    severity: warning
    at_end: true
    kind: symptom
    summary: The log ends where the ranks first talk to each other
    match:
      - 'vLLM is using nccl==|reading GPU P2P access cache|generating GPU P2P access cache|Waiting for \d+ local, \d+ remote core engine|Waiting for creating a placement group|CCL_WARN.{0,40}topology recognition'
    cause: >-
      If it stays there, a rank has not joined, or the ranks can't reach each other. On one host, the IOMMU or
      ACS often blocks peer access between GPUs. Between hosts, the wrong network interface is chosen.
    fix: >-
      Run with NCCL_DEBUG=INFO. On one host, try NCCL_P2P_DISABLE=1, and add `--disable-custom-all-reduce`.
      Between hosts, set VLLM_HOST_IP, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each.
    cases:
      - platforms: [cpu, xpu, ascend]
        cause: If it stays there, a rank has not joined, or the ranks can't reach each other.
        fix: >-
          See where each worker is with `py-spy dump --pid PID`. Between hosts, set VLLM_HOST_IP and
          GLOO_SOCKET_IFNAME on each.

  - id: stopped-while-starting
    kind: consequence
    summary: The server was told to stop before it was ready
    match:
      - 'KeyboardInterrupt: terminated'
    explains: [engine-died]
    cause: >-
      It got SIGTERM while it was starting. On Kubernetes that is nearly always a liveness or start-up probe
      that gives the model too little time to load.
    fix: >-
      Give the start more time: add a startupProbe, or raise its failureThreshold.

  - id: interrupted-while-starting
    kind: consequence
    summary: The start was interrupted from the keyboard
    match:
      - '^\^C$|(?:^|[^\s\w] )KeyboardInterrupt$'
    cause: It got Ctrl-C or SIGINT before it was ready, and had logged no error.
    fix: >-
      Start it again, and wait: loading and compiling can take minutes. If it stays silent, see where it is
      with `py-spy dump --pid PID`.

  - id: start-timed-out
    kind: symptom
    summary: The engine was not ready in time
    match:
      - 'Timed out waiting for (?:new )?engines?\b|Did not receive response from front-end process|Timed out after \d+ seconds waiting for clients|client socket has timed out|DistStoreError: '
    cause: Loading and compiling took longer than the limit, or a rank on another host never joined.
    fix: >-
      Raise VLLM_ENGINE_READY_TIMEOUT_S. With several hosts, start every one, and check the address and port
      of the first.

  - id: worker-timed-out
    kind: wrapper
    summary: A worker did not finish a step in time
    match:
      - 'RPC call to \w+ timed out|Engine iteration timed out|RayChannelTimeoutError|^TimeoutError$'
    needs:
      - 'RPC call to \w+ timed out|Engine iteration timed out|RayChannelTimeoutError'
    explains: [shm-broadcast-waits]
    cause: >-
      The worker logged no error. It hangs in a collective or a kernel, or was compiling, or the step is just
      slower than the limit.
    fix: >-
      See where each worker is with `py-spy dump --pid PID` while it stalls, and try `--enforce-eager`. For
      slow steps, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.
    cases:
      - platforms: [cpu]
        cause: On a CPU, one step with a long prompt can take longer than the limit.
        fix: >-
          Lower `--max-num-batched-tokens`, or raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
          (VLLM_ENGINE_ITERATION_TIMEOUT_S for the V0 engine).

  - id: check-failed
    severity: warning
    summary: Some of doctor's own checks failed
    cause: That is a fault in pdctl. The other checks ran, and their findings hold.
    fix: Please report it, with the output of `pdctl doctor --report`.

  - id: weights-do-not-fit-model
    kind: symptom
    summary: The checkpoint's weights don't fit vLLM's code for this model
    match:
      - 'Following weights were not initialized from checkpoint|There is no module or parameter named|Attempted to load weight .{0,80} into parameter|KeyError: .(?:model\.|language_model\.|visual\.|layers\.)[\w.]*(?:weight|bias|scale|offset)\w*.$'
    cause: >-
      Their names or shapes are not those that it expects. The checkpoint is quantised in a form that this
      release or platform does not read, was saved by another version of transformers, or has the wrong
      config.json.
    fix: Try the original checkpoint, and upgrade vLLM.
    cases:
      - platforms: [ascend]
        cause: >-
          Their names or shapes are not those that it expects. vllm-ascend reads only weights that were
          quantised for Ascend, with a description that fits its release.
        fix: >-
          Use weights made for this vllm-ascend, with `--quantization ascend`; or use the unquantised model.

  - id: config-unreadable
    summary: vLLM can't read its --config file
    match:
      - 'Unable to read the config file|Config file must be of a yaml'
    cause: >-
      The file is not there, is not named .yaml, or is not valid YAML. Tabs and non-breaking spaces are not
      allowed between its parts.
    fix: Correct the path, or the line that the message names.

  - id: main-guard-missing
    summary: The script starts vLLM again in each worker
    match:
      - 'before the current process has finished its bootstrapping|An attempt has been made to start a new process before'
    cause: vLLM spawns its workers, and each imports the main module.
    fix: Move the code that creates `LLM` under `if __name__ == "__main__":`.

  - id: service-variable-clash
    summary: Kubernetes has set one of vLLM's variables to an address
    match:
      - 'VLLM_\w*PORT .{0,80}appears to be a URI|invalid literal for int\(\) with base 10: ''tcp://'
    cause: A Service named vllm gives every pod VLLM_PORT=tcp://..., which vLLM reads as its own setting.
    fix: >-
      Rename the Service, or set `enableServiceLinks: false` on the pod.

  - id: folder-not-writable
    kind: symptom
    summary: vLLM may not write {path|its cache}
    match:
      - '(?:Permission denied|Read-only file system): ''(?P<path>[^'']{0,200}/\.?(?:cache|config|nv|flashinfer)[^'']{0,200})'''
    cause: Its caches lie under the home folder, which this user or this container may not write.
    fix: Set HOME, or HF_HOME and VLLM_CACHE_ROOT, to a folder that it may write.

  - id: user-unknown
    summary: The container runs as a user id that has no name
    match:
      - 'getpwuid\(\): uid not found|No username set in the environment'
    cause: torch names its cache folder after the user.
    fix: Give it a name.
    commands:
      - 'export USER=vllm'

  - id: host-name-unknown
    kind: symptom
    summary: A host name does not resolve
    match:
      - 'gaierror: \[Errno|Temporary failure in name resolution'
    cause: The name is misspelt, or this container has no DNS or no entry for its own host name.
    fix: Correct the name or /etc/hosts, or give an address, as in VLLM_HOST_IP.
    cases:
      - phase: serving
        cause: >-
          The server was already up, so the name came with a request: in the URL of an image or another file,
          or as the address of a KV transfer's peer.
        fix: Correct that name, or give this host a DNS server that knows it.

  - id: quantisation-flag-wrong
    summary: --quantization does not fit this checkpoint
    match:
      - 'does not match the quantization method specified|Cannot find the config file for (?:awq|gptq|\w*marlin|fp8|compressed)'
    cause: >-
      The flag says how the checkpoint is already quantised, and this one is quantised otherwise, or not at
      all.
    fix: >-
      Leave the flag out: vLLM reads the method from the checkpoint.
