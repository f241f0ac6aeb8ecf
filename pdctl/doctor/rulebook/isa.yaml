source: The dynamic loader's and oneDNN's messages, vLLM's cmake/cpu_extension.cmake, and public reports.
rules:
  - id: illegal-instruction
    probe: cpu
    summary: The binaries use instructions that this CPU lacks
    match:
      - 'illegal (?:hardware )?instruction(?:$|[^ ]| +[^w ])|\bSIGILL\b|trap invalid opcode'
      - 'exit(?:ed with)? ?(?:code|status)[:= ]+(?:132|-4)\b|Exited \(132\)|died \(-4\)'
    explains: [model-inspection-failed, extension-does-not-load, import-fails]
    cause: >-
      vLLM's CPU build or a library was compiled for newer vector instructions than {cpu|this processor}
      has, or than the virtual machine passes on: AVX-512, BF16 or AMX on a CPU with AVX2 at most, or SVE
      and BF16 on Arm.
    fix: >-
      Use a recent CPU wheel, which also has an AVX2 variant, or build vLLM from source on this host. In a
      virtual machine, pass the host's CPU model through. Without AVX2, use another machine.
    cases:
      - shape: [foreign]
        summary: '{package} uses instructions that this CPU lacks'
        cause: Its binaries were compiled for newer ones than {cpu|this processor} has, or than the VM passes on.
        fix: >-
          Take another build of {package}, or remove it if it is not used. In a virtual machine, pass the host's
          CPU model through.
      - settings: [cpu=amx_bf16]
        summary: An instruction was refused, though this CPU lists AVX-512 and AMX
        cause: >-
          So the CPU is not too old. The kernel or the hypervisor may not have enabled AMX, or a library was
          built for another vendor's instructions.
        fix: >-
          Start again with PYTHONFAULTHANDLER=1 to see which package it is in. ONEDNN_MAX_CPU_ISA=AVX512_CORE
          keeps oneDNN off AMX.

  - id: no-avx2
    summary: This CPU lacks the instructions that vLLM's CPU backend needs
    match:
      - 'CPU backend requires AVX|CPU does not support x86-64-v\d|CPU ISA level is lower than required|built with baseline optimizations'
      - 'Required CPU features? .{0,40}not (?:detected|found)|compiled to use (?:AVX|SSE)\w* instructions, but'
    explains: [illegal-instruction, dtype-unsupported-on-cpu]
    cause: >-
      On x86 it needs AVX2 at least. A virtual machine with a generic CPU model, or emulation on an Arm
      host, hides it.
    fix: >-
      Pass the host's CPU model through, use an image for the host's own architecture, or use another
      machine.
    cases:
      - needs:
          - 'CPU backend requires AVX512 ISA'
        cause: This old release builds only for CPUs with AVX-512.
        fix: Use a current vLLM, which also runs on AVX2, or a machine with AVX-512.

  - id: dtype-unsupported-on-cpu
    probe: cpu
    ruled_out_by: [cpu=amx_bf16]
    summary: This CPU has no kernels for the model's data type
    match:
      - 'could not create a primitive(?: descriptor)?'
      - '(?:BF16|FP16) weight prepack needs the cpu support|(?:bf16|fp16) path needs the cpu support'
      - 'not implemented for ''(?:Half|BFloat16)'''
      - 'Unsupported CPU attention configuration(?:$|[^:]|: [^h])|Unsupported ISA|requires (?:AVX-?512|AMX)|(?:AMX|AVX-?512)\w* (?:is )?not (?:supported|available)'
      - 'Invalid CPU ISA type|NEON BFMMLA|Unsupported CPU attention ISA|Failed to (?:initialize|enable) AMX|does not support (?:AVX|AMX|bf16)|bf16.{0,40}not support(?:ed)? on (?:this )?(?:ARM|CPU)'
      - 'Unable to get JIT kernel for|Failed to create oneDNN|dnnl.{0,40}(?:unimplemented|isa)\b'
    platforms: [cpu, unknown]
    cause: >-
      The bfloat16, float16 and quantised kernels need AVX-512, AMX or Arm's BF16, and {cpu|this processor}
      or this build does not offer them.
    fix: Use an unquantised model with `--dtype float32`, or a build made on this host.

  - id: cpu-op-needs-isa
    ruled_out_by: [cpu=avx512_bf16]
    kind: symptom
    summary: This CPU build has no `{op}`, which needs newer instructions
    match:
      - '''_C'' object has no attribute ''(?P<op>\w{0,30}onednn\w{0,30}|init_shm_manager|convert_weight_packed|weight_packed_linear|fused_experts_cpu|int8_scaled_mm_with_quant|cpu_gemm_wna16|cpu_fused_moe|prepack_moe_weight)'''
    unless:
      - 'Failed to import from vllm\._C'
    explains: [op-missing]
    cause: >-
      vLLM compiles its quantised, mixture-of-experts and tensor-parallel CPU kernels only for some
      instruction sets, such as AVX-512, and this build or {cpu|this processor} lacks them. Less often, the
      whole extension did not load.
    fix: >-
      Use an unquantised model on one rank, or upgrade vLLM, or use a CPU with AVX-512. The command fails if
      the extension does not load.
    commands:
      - '{python} -c ''import torch, vllm._C'''

  - id: no-native-bfloat16
    severity: info
    summary: This CPU has no bfloat16 instructions
    cause: bfloat16 is emulated here, so float32 is usually faster, at twice the memory.
    fix: >-
      Nothing to do: `pdctl plan` shows the data type that it picks.

  - id: glibc-too-old
    summary: A binary needs a newer glibc than this system has
    match:
      - 'version .(?P<needed>GLIBC_[\d.]+)'' not found'
      - 'manylinux_2_\d+\w*\.whl is not a supported wheel|no wheels with a matching platform tag|wheel.{0,200}(?:is incompatible with|for) the current platform'
    explains: [extension-does-not-load, cpu-op-missing, op-missing, import-fails]
    cause: >-
      The wheel was built on a newer distribution, or for another architecture. vLLM's CPU wheel needs glibc
      2.34. glibc can't be upgraded by itself.
    fix: Use a container or a newer distribution, or build the package from source here.
    commands:
      - ldd --version

  - id: libstdcxx-too-old
    summary: A binary needs {needed}, from a newer libstdc++
    match:
      - 'version .(?P<needed>(?:GLIBCXX|CXXABI)_[\d.]+)'' not found'
      - 'undefined symbol: (?P<needed>__cxa_call_terminate|_ZNK?St\w{1,60})'
    explains: [extension-does-not-load, cpu-op-missing, op-missing, import-fails, undefined-symbol]
    cause: >-
      It was compiled with a newer GCC than the C++ runtime that is loaded: the system's, or conda's own.
    fix: >-
      Provide a newer libstdc++ (in conda, `conda install -c conda-forge libstdcxx-ng`; else through
      LD_PRELOAD), or rebuild the package with this system's compiler.
    cases:
      - needs:
          - 'conda\S*/lib\S*libstdc\+\+\.so\S* version'
        cause: conda's own C++ runtime is loaded, and is older than the binary needs.
        fix: Upgrade it.
        commands:
          - 'conda install -c conda-forge libstdcxx-ng'

  - id: wrong-architecture
    summary: The binary is for another processor architecture
    match:
      - 'exec format error|wrong ELF class|incompatible architecture \(have|no matching manifest for linux/'
      - 'matching platform tag.{0,20}macosx_\w+_x86_64'
    explains: [glibc-too-old, requirements-conflict]
    cause: >-
      An x86 image, wheel or Python was put on an Arm host, or the reverse. Intel Macs have no recent torch.
    fix: Use the image or the wheel for the architecture that `uname -m` prints.

  - id: page-size-unsupported
    summary: A library was built for another memory page size
    match:
      - 'Unsupported system page size|ELF load command (?:address/offset|alignment) not (?:page|properly)-? ?aligned'
    cause: This Arm kernel uses 64 KiB pages, and the library assumes 4 KiB.
    fix: Use a build for 64 KiB pages, or a kernel with 4 KiB pages.

  - id: static-tls-exhausted
    summary: A library was loaded too late to get thread-local storage
    match:
      - '(?:(?:^|: )(?P<library>/[^:]{1,300}): )?cannot allocate memory in static TLS block'
    explains: [import-fails, extension-does-not-load]
    cause: On Arm, glibc keeps little room for libraries, such as libgomp, that are loaded after the start.
    fix: Preload the library that the message names.
    commands:
      - export LD_PRELOAD={library}

  - id: compiler-lacks-isa
    summary: The compiler does not know this CPU's instructions
    match:
      - 'unrecognized command.line option .-m(?:avx|amx)|inlining failed in call to .always_inline.|invalid feature modifier|unknown value .\S+ for .-march'
      - 'X86 backend requires gcc'
    cause: vLLM's CPU kernels need GCC 12.3 or later, and flags that match the target CPU.
    fix: >-
      Build with a newer compiler: set CC and CXX to gcc-12 and g++-12 or later.

  - id: build-needs-avx512
    severity: warning
    summary: This old CPU build may need AVX-512
    match:
      - 'vllm-cpu-release-repo:v0\.(?:\d|1[0-6])\.'
    unless:
      - 'avx512f|Application startup complete'
    cause: >-
      Before 0.17, the prebuilt CPU image and wheel were compiled for AVX-512. On another CPU they die of an
      illegal instruction, often with no message.
    fix: If `lscpu` shows no avx512f, use a recent release, which has an AVX2 variant.

  - id: cpu-not-identified
    survivable: true
    summary: A library can't tell which CPU this is
    match:
      - 'Failed to initialize cpuinfo|Error in cpuinfo: failed to parse|x2APIC is not supported|Can.t (?:read|open) MIDR_EL1'
    cause: >-
      A sandbox, an emulator or a generic virtual CPU hides /sys/devices/system/cpu or parts of CPUID, so no
      kernels can be chosen.
    fix: >-
      Mount /sys, pass the host's CPU model through, and use an image for the host's own architecture.
