"""What /metrics/engines shows: every engine's own metrics on one page."""

import asyncio
import re
from collections import defaultdict
from time import monotonic

from pdctl.proxy.upstreams.monitor import READ_SECONDS
from pdctl.proxy.upstreams.poller import Poller
from pdctl.proxy.upstreams.table import Upstream, UpstreamTable
from pdctl.proxy.wire.client import fetch

FRESH_SECONDS = 1.0  # the route needs no key, and each reading costs an engine milliseconds
_COMMENT = re.compile(rb"# (HELP|TYPE) ([\w:]+) ")
_SAMPLE = re.compile(rb"([A-Za-z_:][\w:]*)(?:\{(.*)\})? +([-+.\w]+(?: -?\d+)?)")
_SCRAPED = b"# HELP pdctl_engine_scraped 1 if its metrics could be read.\n# TYPE pdctl_engine_scraped gauge\n"


class MergedPage:
    """Prometheus wants each family's samples together, under one description.

    Lines are relabelled as text: the client library's parser would stall every stream for seconds.
    """

    def __init__(self) -> None:
        self._comments: defaultdict[bytes, dict[bytes, bytes]] = defaultdict(dict)
        self._samples: defaultdict[bytes, list[bytes]] = defaultdict(list)

    def add(self, text: bytes, labels: bytes) -> None:
        family = b""
        for line in text.splitlines():
            if sample := _SAMPLE.fullmatch(line):
                name, own, value = sample.groups()
                family = family if family and name.startswith(family) else name
                self._samples[family].append(
                    b"%b{%b} %b" % (name, labels + b"," + own if own else labels, value)
                )
            elif comment := _COMMENT.match(line):
                kind, family = comment.groups()
                self._comments[family].setdefault(kind, line)

    def render(self) -> bytes:
        families = (
            [*self._comments[name].values(), *samples, b""] for name, samples in self._samples.items()
        )
        return b"".join(map(b"\n".join, families))


class MetricsPage(Poller):
    def __init__(self, upstreams: UpstreamTable) -> None:
        self._upstreams = upstreams
        self._text = b""

    async def render(self) -> bytes:
        if self.is_being_read or monotonic() > self.read_at + FRESH_SECONDS:
            await asyncio.shield(self.refresh())
        return self._text

    async def _read(self) -> None:
        page = MergedPage()

        async def read(engine: Upstream) -> None:
            # Prometheus keeps `instance` for the target, and vLLM keeps `engine` for a data-parallel rank.
            labels = f'pdctl_instance="{engine.name}",pdctl_role="{engine.role}"'.encode()
            text = await fetch(engine.url, b"GET /metrics", b"", READ_SECONDS)
            page.add(_SCRAPED + b"pdctl_engine_scraped %d" % (text is not None), labels)
            page.add(text or b"", labels)

        await asyncio.gather(*map(read, self._upstreams.engines.values()))
        self._text = page.render()
