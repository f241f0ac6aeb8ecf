"""The stand-in's EngineCores, which only relay, and their Workers, each of which holds the whole KV."""

import ctypes
import itertools
import json
import mmap
import multiprocessing.util
import os
import sys
import time
import zlib
from array import array
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from pdctl.connector import LENDING_VARIABLE
from pdctl.connector.blocks import Geometry, Layer
from pdctl.connector.borrower import Borrower
from pdctl.connector.folder import TransferError, ensure_private
from pdctl.connector.groups import Group
from pdctl.connector.holder import Holder
from pdctl.connector.loader import Loader
from pdctl.connector.pacing import Pacer
from pdctl.connector.pool import OwnPool
from pdctl.connector.transfers import Transfers
from tests.standin import machine, side_channel
from tests.standin.faults import fault

BLOCK_TOKENS, BLOCKS = 128, 1024
BLOCK_BYTES = BLOCK_TOKENS * 8


@contextmanager
def variables(env):
    before = dict(os.environ)
    os.environ.update(env)
    yield
    for name in env.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def spawn(title, options, env=None):
    """Through the call that multiprocessing makes, and with variables set just before it, as in vLLM."""
    (requests, to_child), (from_child, replies) = os.pipe(), os.pipe()
    code = f"from tests.standin.worker import main; main({title!r}, {options!r}, {requests}, {replies})"
    with variables(env or {}):
        argv = [sys.executable, "-c", code, "--multiprocessing-fork"]
        multiprocessing.util.spawnv_passfds(os.fsencode(sys.executable), argv, [requests, replies])
    os.close(requests)
    os.close(replies)
    return SimpleNamespace(stdin=os.fdopen(to_child, "w", 1), stdout=os.fdopen(from_child))


def call(process, line):
    try:
        process.stdin.write(line)
        return process.stdout.readline()
    except OSError:
        return ""


class Worker:
    def __init__(self, rank, ranks, config, kv_bytes):
        self.counts, self.started, self.sequences = Counter(), time.time(), {}
        self.borrower, self.pacer = None, Pacer()
        self.next_block = itertools.cycle(range(BLOCKS))
        self.openmp = machine.OpenMp() if "VLLM_CPU_OMP_THREADS_BIND" in os.environ else None
        extra = config["kv_connector_extra_config"] if config else {}
        # It plays NIXL with the tmpfs protocol too. Each rank has a lease of its own.
        folder = Path(extra.get("path") or f"{os.environ['STANDIN_FAULTS']}/kv")
        node = machine.bind_memory()
        self.weights = bytearray(b"x" * 2**24)  # so that tests can see where its memory lies
        machine.check_shared_memory(machine.REPLY_QUEUE)
        if self.openmp:
            machine.check_shared_memory(machine.COLLECTIVE_PER_THREAD * self.openmp.threads * (ranks > 1))
            self.openmp.compute()
            machine.check_free_memory(node, kv_bytes, folder)
        if not config:
            return
        self.has_device_buffer = config.get("kv_buffer_device", "cpu") != "cpu"
        ensure_private(folder)
        geometry, self.pool = Geometry(BLOCKS, (Layer(0, BLOCK_BYTES, BLOCK_BYTES),)), None
        if config["kv_role"] == "kv_producer":
            self.pool = OwnPool(folder, geometry, max(geometry.end, kv_bytes if self.openmp else 0))
            self.pool.publish()
            self.address = self.pool.address
        else:
            self.memory = mmap.mmap(-1, geometry.end)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
            self.loader = Loader(folder, 0, geometry.shifted(self.address))
        pools = [self.pool.name] if self.pool else []
        self.transfers, self.holder = (
            Transfers(folder, [Group(BLOCK_TOKENS)], 30, "stand-in", pools),
            Holder(folder),
        )
        self.rank, self.uses_nixl = rank, config["kv_connector"] == "NixlConnector"
        if self.uses_nixl and self.openmp:
            machine.start_nixl()

    def begin(self, id, prompt, params):
        if (killer := fault("killer")) and prompt == json.loads(killer.read_text()):
            os._exit(1)
        if "leases" in params:
            params = {**params, "lease": params["leases"][self.rank % len(params["leases"])]}
        request = SimpleNamespace(request_id=id, prompt_token_ids=prompt, kv_transfer_params=params)
        vars(request).update(lora_request=None, mm_features=[], prompt_embeds=None)
        request.skip_reading_prefix_cache = False
        blocks = [next(self.next_block) for _ in range(0, len(prompt), BLOCK_TOKENS)]
        self.sequences[id] = list(prompt)
        if params.get("do_remote_prefill"):
            self.load(request, blocks)
        if params.get("do_remote_decode") and not fault("no-handle"):
            return self.hold(request, blocks)
        return None

    def hold(self, request, blocks):
        data = array("q", request.prompt_token_ids).tobytes()
        for index, block in enumerate(blocks):
            part = data[index * BLOCK_BYTES :][:BLOCK_BYTES]
            ctypes.memmove(self.address + block * BLOCK_BYTES, part, len(part))
        handle = self.transfers.grant(request, [blocks])
        self.holder.hold(self.transfers.take_work().holds)
        self.holder.release()
        return handle

    def load(self, request, blocks):
        poison = fault("poisoned")
        try:
            if poison and poison.stat().st_mtime > self.started:
                raise TransferError("stale state")
            if self.uses_nixl and not side_channel.reaches(request.kv_transfer_params):
                raise TransferError("the handshake failed")
            if fault("ignore-handle") or (self.has_device_buffer and fault("device-buffer")):
                return
            tokens = self.transfers.claim(request, 0)
        except TransferError:
            self.counts["vllm:tmpfs_num_failed_transfers_total"] += 1
            return
        self.transfers.load(request, [blocks], tokens)
        for load in self.transfers.take_work().loads:
            self.loader.start(load)
        for outcome in self.loader.collect(30):
            self.transfers.loaded([request.request_id])
            if outcome.error:
                self.counts["vllm:tmpfs_num_failed_transfers_total"] += 1
                continue
            self.counts["vllm:tmpfs_num_transfers_total"] += 1
            self.counts["vllm:tmpfs_bytes_transferred_total"] += outcome.bytes
            self.counts["vllm:tmpfs_xfer_time_seconds_total"] += outcome.seconds
            data = b"".join(ctypes.string_at(self.address + n * BLOCK_BYTES, BLOCK_BYTES) for n in blocks)
            self.sequences[request.request_id][:tokens] = array("q", data)[:tokens]
            is_stale = fault("stale-after-step") and tokens > int(fault("stale-after-step").read_text())
            self.sequences[request.request_id][0] += bool(fault("corrupt") or is_stale)

    def step(self, id):
        if crash := fault("crash-in-step"):
            sys.exit(crash.read_text())
        if hang := fault("hang"):
            hang.unlink()
            time.sleep(3600)
        if escape := fault("escape"):
            os.sched_setaffinity(0, map(int, escape.read_text().split()))
            escape.unlink()
        self.compute()
        if long_step := fault("long-step"):
            with suppress(FileNotFoundError), long_step.open("r+") as file:
                file.write("begun")
        while fault("long-step"):
            self.compute()
        self.counts["vllm:iteration_tokens_total_count"] += 1
        self.counts["vllm:generation_tokens_total"] += 1
        sequence = self.sequences[id]
        sequence.append(zlib.crc32(array("q", sequence).tobytes()) % 1000)
        return sequence[-1]

    def compute(self):
        if LENDING_VARIABLE in os.environ:
            self.borrower = self.borrower or Borrower(on_resize=lambda: None)
            while pause := self.pacer.pause_left():  # in vLLM, decode's scheduler does this
                self.borrower.lend()
                time.sleep(min(pause, 0.01))
            self.pacer.begin_step()
            self.borrower.begin_step()
        if self.openmp:
            self.openmp.compute()
        self.pacer.end_step(0)

    def empty_step(self):
        if self.borrower:
            self.borrower.skip_step()


def set_title(title):
    """A process's name holds 15 characters, so a rank shows only in its command line, as in vLLM."""
    Path("/proc/self/comm").write_text(title)
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, title.encode().ljust(end - start, b"\0"), end - start)


def relay(data_rank, suffix, is_numbered, **options):
    machine.check_shared_memory(machine.INPUT_QUEUE)
    ranks, config, address = options["ranks"], options["config"], {}
    title = f"Worker{suffix if is_numbered else ''}"
    workers = [
        spawn(title if ranks == 1 else f"{title}_TP{rank}", {**options, "rank": rank}, env)
        for rank, env in enumerate(machine.worker_environments(ranks, data_rank))
    ]
    if config and config["kv_connector"] == "NixlConnector":
        address = side_channel.listen(config["engine_id"] + suffix.lower(), data_rank)
    for line in sys.stdin:
        replies = [json.loads(call(worker, line) or sys.exit(1)) for worker in workers]
        results = [result for result, _ in replies]
        result = results[0]
        if isinstance(result, dict):
            result |= address
            if ranks > 1:
                result["leases"] = [each["lease"] for each in results]
        print(json.dumps([result, sum((Counter(counts) for _, counts in replies), Counter())]), flush=True)


def work(**options):
    worker = Worker(**options)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        result = getattr(worker, method)(*arguments) if method else None
        with suppress(BrokenPipeError):
            print(json.dumps([result, worker.counts]), flush=True)


def main(title, options, requests, replies):
    sys.stdin, sys.stdout = os.fdopen(requests), os.fdopen(replies, "w")
    set_title(f"VLLM::{title}")
    if job := {"EngineCore": relay, "Worker": work}.get(title.partition("_")[0]):
        job(**options)
    time.sleep(3600)  # like vLLM's, these outlive their parent
