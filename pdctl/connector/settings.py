"""The connector's settings, and the engines that it refuses.

`disk_path` and `disk_bytes` turn the disk cache on. Every engine that shares the folder should get the same
limit. The engine measures its own rates of reading and computing. The disk cache serves the engines that can
share a prefix cache (`sharing.can_share`, with neither staging nor asynchronous scheduling), and needs:

- `path`, even for an engine without peers. That one is a `kv_consumer`, like a decode. Without `share_cache`
  it keeps only an index there, of 32 bytes a block.
- A `kv_identity` and block hashes that are the same at every start. vLLM's are from 0.32 on, unless
  `prefix-caching-hash-algo` is an xxhash; for those and for older releases, set PYTHONHASHSEED.
"""

from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from .groups import Kind, is_plain, read_groups
from .store import Store

# This hook came after 0.27.1, and is the only way to report a failed load of anything but plain attention.
HAS_TRANSFER_RESULTS = hasattr(KVConnectorBase_V1, "get_transfer_results")


class Settings:
    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        kv_transfer_config = config.kv_transfer_config
        extra = kv_transfer_config.kv_connector_extra_config
        if "path" not in extra:
            raise ValueError("TmpfsConnector needs a folder on a tmpfs: set kv_connector_extra_config.path")
        self.config, self.folder = config, Path(extra["path"])
        self.groups, self.blocks = read_groups(kv_cache_config), kv_cache_config.num_blocks
        self.is_producer = kv_transfer_config.is_kv_producer
        self.is_consumer = kv_transfer_config.is_kv_consumer
        self.lease_seconds = float(extra.get("lease_seconds", 120))
        self.staging_bytes = int(extra.get("staging_bytes", 0))
        self.kv_identity: str | None = extra.get("kv_identity")
        self.disk = (
            Store(Path(extra["disk_path"]), int(extra["disk_bytes"])) if "disk_path" in extra else None
        )
        self.moves_cache = not self.staging_bytes and bool(self.is_producer or extra.get("share_cache"))
        self._refuse_unsupported(config)

    def _refuse_unsupported(self, config: Any) -> None:
        parallel_config, plain = config.parallel_config, is_plain(self.groups)
        # These spread a block's tokens over several ranks.
        shards = parallel_config.decode_context_parallel_size * parallel_config.prefill_context_parallel_size
        on_device = config.device_config.device_type != "cpu"
        has_states = any(group.kind is Kind.STATE for group in self.groups)
        problems = {
            "can't serve pipeline parallelism": parallel_config.pipeline_parallel_size > 1,
            "can't serve context parallelism": shards > 1,
            "needs staging_bytes on a device": on_device and not self.staging_bytes,
            "needs vLLM 0.32 or later for staging": self.staging_bytes and not HAS_TRANSFER_RESULTS,
            "needs vLLM 0.32 or later for windows and states": not (plain or HAS_TRANSFER_RESULTS),
            "can't speculate with states": config.speculative_config and has_states,
        }
        if problem := next((text for text, applies in problems.items() if applies), None):
            raise NotImplementedError(f"The tmpfs connector {problem}. Set transfer.connector to nixl.")
        # To copy cached states, V2 notes their addresses before the connector has moved the cache.
        is_v2 = getattr(config, "use_v2_model_runner", True)  # from 0.34 on there is no other
        if self.moves_cache and has_states and is_v2 and config.cache_config.enable_prefix_caching:
            raise NotImplementedError(
                "The tmpfs connector can't serve state layers with a prefix cache under vLLM's V2 model "
                "runner. Set `enable-prefix-caching: false` for both roles."
            )
