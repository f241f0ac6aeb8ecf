"""Which of rig_checks.py run on which model. Both Pythons read this: the tests' and the engine's."""

BLOCK, WINDOW, CHUNK, STEP, CONTEXT = 32, 75, 64, 96, 512
PAGE = BLOCK * 64  # bytes, of one layer
# Its layers, and whether it has a prefix cache.
MODELS = {
    "full": (["full"] * 2, True),
    "latent": (["latent"] * 2, False),
    "window": (["window"] * 2, True),
    "mixed": (["window", "window", "full"], True),
    "chunked": (["chunk", "full"], True),
    "hybrid": (["state", "full", "state"], False),
    "cached-hybrid": (["state", "full", "window"], True),
    "state": (["state"] * 2, False),
}
_ALWAYS = (
    "prompts_move_whole_and_no_more",
    "a_crowd_moves_in_any_order",
    "a_repeated_or_longer_prompt_is_right",
    "a_failed_load_is_computed",
    "requests_that_are_dropped_or_preempted_strand_nothing",
)
_SHARING = ("the_next_turn_loads_the_answer_from_decode", "shared_blocks_are_right_while_peers_reuse_them")
_KEEPING_APART = (
    "only_engines_of_one_fingerprint_exchange_kv",
    "an_adapter_is_stamped_as_each_engine_loaded_it",
    "kv_of_an_adapter_that_was_replaced_meanwhile_is_not_offered",
)
_ON_DISK = (
    "a_damaged_file_is_computed_and_written_again",
    "blocks_on_disk_are_right_while_engines_reuse_them",
)
CASES = [
    *(
        ("a_conversation_is_loaded_from_disk_after_a_restart", name, False)
        for name in ("full", "window", "mixed")
    ),
    *((check, name, False) for check in _ON_DISK for name in ("full", "mixed")),
    ("a_lone_engine_loads_what_it_has_evicted", "window", False),
    ("a_late_writer_still_finds_the_blocks_that_left_the_window", "mixed", False),
    ("no_other_key_model_or_canary_gets_a_hit_on_disk", "full", False),
    ("a_request_that_runs_through_a_clearing_leaves_nothing", "full", False),
    ("a_hung_disk_costs_a_recomputation", "full", False),
    ("a_prompt_on_disk_overtakes_a_shorter_one", "full", False),
    *((check, name, is_staged) for check in _ALWAYS for name in MODELS for is_staged in (False, True)),
    *((check, name, False) for check in _SHARING for name in ("full", "window", "mixed")),
    *(("no_block_with_a_rejected_draft_is_shared", name, False) for name in ("full", "window", "mixed")),
    ("speculating_streams_are_right_when_preempted", "mixed", False),
    ("blocks_for_lookahead_are_neither_leased_nor_loaded", "full", False),
    ("speculation_with_states_is_refused", "hybrid", False),
    ("a_prompt_that_ends_in_an_image_is_not_cut", "mixed", False),
    ("a_prompt_larger_than_the_staging_file_gets_no_handle", "full", True),
    ("staging_goes_unpinned_where_vllm_cannot_pin", "full", True),
    *((check, "full", is_staged) for check in _KEEPING_APART for is_staged in (False, True)),
    ("an_adapter_is_stamped_as_each_engine_loaded_it", "mixed", False),
    *(("a_prompt_beside_streams_takes_small_steps", name, False) for name in ("full", "mixed", "hybrid")),
    ("a_prompt_is_not_cut_below_a_block_of_cached_states", "cached-hybrid", False),
    *(("a_load_starts_in_one_step_without_the_streams", name, False) for name in ("full", "hybrid")),
    ("streams_pause_until_a_request_comes", "full", False),
    ("a_reset_withdraws_the_index", "full", False),
    ("cached_states_are_refused_where_v2_keeps_their_addresses", "hybrid", False),
    *(("any_data_parallel_rank_reads_any_other", name, False) for name in ("full", "mixed", "hybrid")),
    ("any_data_parallel_rank_reads_any_other", "full", True),
    ("a_rank_that_steps_with_others_is_never_idle", "full", False),
    ("each_data_parallel_rank_has_its_own_counters", "full", False),
]
