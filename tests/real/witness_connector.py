"""A cache connector that keeps nothing, and counts requests. Like LMCache's, it lacks the hybrid manager."""

from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Nothing(KVConnectorMetadata):
    pass


class WitnessConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._log = Path(vllm_config.kv_transfer_config.get_from_extra_config("log", None))

    def request_finished(self, request, block_ids):
        with self._log.open("a") as file:
            print(request.num_prompt_tokens, file=file)
        return False, None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def _ignore(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _ignore
