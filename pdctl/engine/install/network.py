"""Whether a server answers, known on time, whatever the network does."""

import contextlib
import queue
import ssl
import threading


def status_of(url: str, seconds: float, proxy: str | None, verify: ssl.SSLContext | bool) -> int:
    """Raises an OSError that says why no answer came."""
    import httpx  # slow to import

    results: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()

    def get() -> None:
        try:
            with (
                httpx.Client(proxy=proxy, verify=verify, timeout=seconds, follow_redirects=True) as client,
                client.stream("GET", url) as response,
            ):
                results.put(response.status_code)
        except Exception as error:
            results.put(error)

    # A thread, since httpx's time-outs cover neither name look-ups nor a server that trickles.
    threading.Thread(target=get, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        result = results.get(timeout=seconds)
        if isinstance(result, int):
            return result
        if not isinstance(result, httpx.TimeoutException):
            raise ConnectionError(str(result) or type(result).__name__)
    raise TimeoutError(f"no answer in {seconds:g} s")
