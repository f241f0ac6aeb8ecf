"""Copies between a device and a staging file, with torch alone. The engine's Python runs this file."""

import gc
import random
import sys
import threading
from pathlib import Path

import torch

from pdctl.connector import device as device_module
from pdctl.connector.device import DeviceCache, Pinning
from pdctl.connector.folder import TransferError
from pdctl.connector.pool import OwnPool, PeerPool
from pdctl.connector.tensors import geometry_of, pages_of

BLOCKS, FILE_BLOCKS = 96, 64
# Each gives the layers of a cache, as views of one buffer.
LAYOUTS = {
    "by layer": lambda raw: list(raw.view(torch.bfloat16).view(4, BLOCKS, 2, 16, -1)),
    "by block": lambda raw: list(raw.view(BLOCKS, 4, -1).unbind(1)),
    "split for the kernel": lambda raw: list(raw.view(4, BLOCKS * 4, 8, -1).transpose(2, 3)),
    "states of an odd size over attention": lambda raw: [
        *raw.view(4, BLOCKS, -1)[:, :, :1001],
        *raw.view(4, BLOCKS, -1)[:3],
    ],
}


def pinning(kind, pinned):
    """What vLLM's host_register does on CUDA and ROCm. Elsewhere that needs vLLM, so nothing is pinned."""

    def pin(address, size):
        assert kind != "cuda" or int(torch.cuda.cudart().cudaHostRegister(address, size, 0)) == 0
        pinned.add(address)
        return True

    def unpin(address):
        assert f"{address - 2**21:x}-" in Path("/proc/self/maps").read_text(), "it must still be mapped"
        assert kind != "cuda" or int(torch.cuda.cudart().cudaHostUnregister(address)) == 0
        pinned.remove(address)

    return Pinning(pin, unpin)


def on_a_thread(function, *arguments):
    """As in the connector, where a copy has its own thread and stream."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*arguments)))
    thread.start()
    thread.join()
    return results[0]


def as_bytes(layer):
    return layer.reshape(BLOCKS, -1).contiguous().view(torch.uint8).cpu()


def check(kind, folder, layout):
    chance, pinned = random.Random(0), set()
    buffers = [torch.randint(256, (4 * BLOCKS * 8192,), dtype=torch.uint8).to(kind) for _ in range(2)]
    ours, theirs = map(layout, buffers)
    prefill, decode = (DeviceCache(pages_of(each, BLOCKS), pinning(kind, pinned)) for each in (ours, theirs))
    geometry = prefill.file_geometry(FILE_BLOCKS)
    own = OwnPool(folder, geometry, geometry.end)
    own.publish()
    peer = PeerPool(folder / own.file, pinnable=True)
    for count in (1, 7, FILE_BLOCKS):
        sources, targets = (chance.sample(range(BLOCKS), count) for _ in range(2))
        staged = sorted(chance.sample(range(FILE_BLOCKS), count))
        on_a_thread(prefill.copy_out, own, sources, staged)
        expected = [as_bytes(layer).bitwise_xor(200) for layer in theirs]
        for wanted, layer in zip(expected, ours, strict=True):
            wanted[targets] = as_bytes(layer)[sources]
        for value in range(201):  # a step that is still running when the load starts
            buffers[1].bitwise_xor_(value)
        decode.wait_for_model()
        assert on_a_thread(decode.copy_in, peer, staged, targets) == count * prefill.block_bytes
        assert all(map(torch.equal, map(as_bytes, theirs), expected))
    assert pinned == {own.address, peer.address}
    del peer
    gc.collect()
    assert pinned == {own.address}


def check_refusals(kind, folder):
    pages = pages_of(
        LAYOUTS["by layer"](torch.zeros(4 * BLOCKS * 8192, dtype=torch.uint8, device=kind)), BLOCKS
    )
    cache = DeviceCache(pages, pinning(kind, set()))
    whole_cache = geometry_of(pages).shifted(-pages[0].data_ptr())
    for geometry, block in ((cache.file_geometry(4), 4), (whole_cache, 0)):
        pool = OwnPool(folder, geometry, geometry.end)
        try:
            cache.copy_in(pool, [block], [0])
        except TransferError:
            continue
        raise AssertionError(f"block {block} was copied")


def main(kind, folder):
    if kind == "gpu":
        if not torch.accelerator.is_available():
            return "absent"
        kind = torch.accelerator.current_accelerator().type
    device_module._BATCH_BYTES = 5 * 4 * 8192  # so that a prompt takes several batches
    for layout in LAYOUTS.values():
        check(kind, folder, layout)
    check_refusals(kind, folder)
    return "passed"


if __name__ == "__main__":
    print(main(sys.argv[1], Path(sys.argv[2])))
