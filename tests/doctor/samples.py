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


def ids(findings, severity=None):
    return [finding.id for finding in findings if severity in (None, finding.severity)]
