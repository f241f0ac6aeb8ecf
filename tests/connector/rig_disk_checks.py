"""The disk cache's part of rig_checks.py. The rig's model fails wherever a loaded block is wrong."""

import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

from pdctl.connector import disk_lookup, disk_reader, worker_side
from pdctl.connector.block_files import BlockFiles
from pdctl.connector.salts import NO_KEY, owned_salt, throwaway_salt
from pdctl.connector.saver import busy_workers
from pdctl.connector.store import Store
from tests.connector.rig import run
from tests.connector.rig_cases import BLOCK, PAGE

# The rig's model is faster than any disk, and the machine may be busy.
worker_side._NOISE_SECONDS = disk_reader._PATIENCE_SECONDS = disk_lookup._LOOKUP_SECONDS = 60


def with_disk(pair, size=2**24):
    folder = tempfile.mkdtemp(dir=pair.folder.parent)
    pair.restart(disk_path=folder, disk_bytes=size)
    return Store(Path(folder))


def flush(pair):
    run(pair.engines, lambda: not any(engine.scheduler.has_requests() for engine in pair.engines))
    run([], lambda: time.sleep(0.01) or not busy_workers(pair.folder))


def serve(pair, engine, prompt, **fields):
    """What the engine counted for it."""
    engine.counts.clear()
    engine.finish(engine.add(prompt, 1, **fields))
    flush(pair)
    return engine.counts


def files_in(store):
    return sorted(store.root.glob("blocks/*/*"))


def a_conversation_is_loaded_from_disk_after_a_restart(pair):
    store, prompt = with_disk(pair), pair.prompt(200)
    pair.answer([prompt], pair.handles(prompt), tokens=89)
    history = [*pair.requests[0].all_token_ids, *pair.prompt(11)]
    flush(pair)
    pair.restart()
    counts = pair.answer([history], pair.handles(history))
    flush(pair)
    own = pair.prefill.counts
    assert own["computed"] <= 12 and (own["disk_hits"], own["disk_hit_tokens"]) == (1, 288), own
    assert not own["num_transfers"] and not own["bytes_transferred"] and not own["shared_bytes"], own
    assert (counts["computed"], counts["num_transfers"], counts["disk_hits"]) == (3, 1, 0), counts
    assert (store.usage()[NO_KEY].hits, store.usage()[NO_KEY].hit_tokens) == (1, 288)


def a_lone_engine_loads_what_it_has_evicted(pair):
    """Its cache is no file."""
    with_disk(pair)
    lone, prompt = pair.start("kv_consumer", share_cache=False), pair.prompt(200)
    assert serve(pair, lone, prompt)["computed"] == 200
    lone.finish(*(lone.add(pair.prompt(200), 1) for _ in range(25)))
    counts = serve(pair, lone, prompt)
    assert (counts["computed"], counts["disk_hit_tokens"]) == (8, 192), counts


def a_late_writer_still_finds_the_blocks_that_left_the_window(pair):
    store, prompt = with_disk(pair), pair.prompt(450)
    with store._locked():
        lone = pair.start("kv_consumer", share_cache=False)
        lone.finish(lone.add(prompt, 1))
    flush(pair)
    pair.restart()
    assert serve(pair, pair.decode, [*prompt[:128], *pair.prompt(5)])["computed"] == 5


def a_damaged_file_is_computed_and_written_again(pair):
    store, prompt = with_disk(pair), pair.prompt(2 * BLOCK + 1)
    serve(pair, pair.decode, prompt)
    path = files_in(store)[0]
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + bytes([whole[100] ^ 1]) + whole[101:])
    pair.restart()
    counts = serve(pair, pair.decode, prompt)
    assert counts["computed"] > 1 and counts["disk_failed_loads"] == 1, counts
    assert not counts["num_failed_transfers"] and not counts["shared_discards"], counts
    pair.restart()
    assert serve(pair, pair.prefill, prompt)["computed"] == 1


def blocks_on_disk_are_right_while_engines_reuse_them(pair):
    """The store is too small for the stories, and the engines share nothing else."""
    limit = 2**16 + 100 * 3 * PAGE
    store, stories = with_disk(pair, limit), [pair.prompt(400) for _ in range(12)]
    engines = [pair.start("kv_consumer", share_cache=False) for _ in range(2)]
    for step in range(200):
        engine = pair.chance.choice(engines)
        if len(engine.scheduler.requests) < 3:
            engine.add(pair.chance.choice(stories)[: pair.chance.randint(2, 400)], pair.chance.randint(1, 5))
        engine.step()
        if step == 100:
            flush(pair)
    flush(pair)
    assert all(engine.counts["disk_hits"] and engine.is_empty for engine in engines)
    assert not any(engine.counts["disk_failed_writes"] for engine in engines)
    assert sum(path.stat().st_size for path in store.root.rglob("*") if path.is_file()) <= limit


def no_other_key_model_or_canary_gets_a_hit_on_disk(pair):
    store, prompt, canary = with_disk(pair), pair.prompt(200), throwaway_salt()
    anna, ben = "a" * 16, "b" * 16

    def computed(salt):
        return serve(pair, pair.prefill, prompt, cache_salt=salt)["computed"]

    assert computed(canary) == 200 and files_in(store) == []
    assert computed(owned_salt(anna, "s")) == 200
    pair.restart()
    salts = (canary, None, owned_salt(ben, "s"), owned_salt(anna, "t"), owned_salt(anna, "s"))
    assert list(map(computed, salts)) == [200, 200, 200, 200, 8]
    store.clear(anna)
    pair.restart()
    assert [computed(owned_salt(owner, "s")) for owner in (anna, ben)] == [200, 8]
    pair.restart(kv_identity="another")
    assert computed(owned_salt(ben, "s")) == 200


def a_request_that_runs_through_a_clearing_leaves_nothing(pair):
    store, prompt = with_disk(pair), pair.prompt(200)
    serve(pair, pair.decode, prompt[:100])
    request = pair.decode.add(prompt, 40)
    pair.decode.step()
    store.clear()
    pair.decode.finish(request)
    flush(pair)
    assert files_in(store) == []


def a_hung_disk_costs_a_recomputation(pair):
    with_disk(pair)
    prompt, other = pair.prompt(200), pair.prompt(200)
    for each in (prompt, other):
        serve(pair, pair.decode, each)
    for call, module, limit in (
        ("has", disk_lookup, "_LOOKUP_SECONDS"),
        ("read", disk_reader, "_PATIENCE_SECONDS"),
    ):
        pair.restart()
        mended, method = threading.Event(), getattr(BlockFiles, call)

        def hang(*args, mended=mended, method=method):
            result = method(*args)
            mended.wait()
            return result

        with (
            mock.patch.object(BlockFiles, call, hang),
            mock.patch.object(module, limit, 0.05),
            mock.patch.object(worker_side, "_NOISE_SECONDS", 0),
        ):
            try:
                first = dict(serve(pair, pair.decode, prompt))
                second = serve(pair, pair.decode, other)
            finally:
                mended.set()
        assert first["computed"] == 200 and first.get("disk_slow_loads", 0) == (call == "read"), first
        assert (second["computed"], second["disk_failed_loads"]) == (200, 0), "it tried the disk again"


def a_prompt_on_disk_overtakes_a_shorter_one(pair):
    with_disk(pair)
    long = pair.prompt(450)
    serve(pair, pair.prefill, long)
    pair.restart()
    with (
        mock.patch.object(disk_lookup, "_WAIT_SECONDS", 60),
        mock.patch.object(worker_side, "_IDLE_WAIT_SECONDS", 60),
    ):
        short = pair.prefill.add(pair.prompt(400), 1)
        pair.prefill.step()
        pair.prefill.finish(pair.prefill.add(long, 1))
    assert not short.is_finished()
