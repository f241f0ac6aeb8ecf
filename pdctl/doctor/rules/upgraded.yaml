# Doctor's rules are in ../rulebook. A supervisor that pdctl 0.1 started reads this folder when an engine
# first fails, even after an upgrade. It crashes on a field that it does not know, or without this rule.
source: pdctl
rules:
  - id: unknown-error
    summary: The engine logged an error
    cause: pdctl was upgraded after this deployment started, so the deployment can't look the error up.
    fix: Run `pdctl doctor`, which reads the engine's log.
