"""The cases in cases/FAMILY.yaml: for each rule, texts whose first finding it must be."""

from pathlib import Path

import yaml

CASES = [
    (rule_id, text)
    for path in sorted((Path(__file__).parent / "cases").glob("*.yaml"))
    for rule_id, texts in yaml.safe_load(path.read_text(encoding="utf-8")).items()
    for text in texts
]

CRASH = """\
INFO 03-01 10:00:00 [__init__.py:10] Automatically detected platform cpu.
(Worker pid=41) ERROR 03-01 10:00:09 [executor.py:90] WorkerProc failed to start.
(Worker pid=41) ERROR 03-01 10:00:09 [executor.py:90] Traceback (most recent call last):
(Worker pid=41) ERROR 03-01 10:00:09 [executor.py:90]   File "/env/vllm/cpu_worker.py", line 7, in __init__
(Worker pid=41) ERROR 03-01 10:00:09 [executor.py:90]     torch.ops._C.init_cpu_memory_env([node])
(Worker pid=41) ERROR 03-01 10:00:09 [executor.py:90] AttributeError: '_OpNamespace' '_C' object has no \
attribute 'init_cpu_memory_env'
RuntimeError: Engine core initialization failed. See root cause above.
"""

SERVED = """\
INFO:     Application startup complete.
INFO:     127.0.0.1:40000 - "POST /v1/completions HTTP/1.1" 200 OK
"""

PREFILL_CRASH = """\
INFO 03-01 10:00:00 [a.py:1] Received request cmpl-5f3a9c21-0: params: SamplingParams(n=1)
(EngineCore pid=7) ERROR 03-01 10:00:01 [core.py:1] EngineCore encountered a fatal error.
(EngineCore pid=7) ERROR 03-01 10:00:01 [core.py:1] torch.OutOfMemoryError: CUDA out of memory.
"""
DECODE_FAULT = """\
(Worker pid=9) ERROR 03-01 10:00:20 [a.py:1] NIXL transfer failure: handshake_failed | Context: \
{'request_id': 'cmpl-5f3a9c21-0-77aa'}
"""


def traceback(error, *functions, file="/env/site-packages/vllm/model.py", prefix=""):
    frames = [f'  File "{file}", line 12, in {function}\n    step()' for function in functions]
    text = "\n".join(["Traceback (most recent call last):", *frames, error])
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def ids(findings, severity=None):
    return [finding.id for finding in findings if severity in (None, finding.severity)]
