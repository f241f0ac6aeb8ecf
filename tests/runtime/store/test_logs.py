import time

from pdctl.runtime.store import logs
from pdctl.runtime.store.state_file import folder_of


def texts(reader):
    return [(line.source, line.text) for line in reader.read()]


def test_lines_are_merged_by_time_and_given_once(home):
    logs.folder_of("d").mkdir(parents=True)
    logs.begin_run("d")
    first, second, reader = logs.Log("d", "a"), logs.Log("d", "b"), logs.Reader("d")
    for log, line in ((second, "100%s"), (first, "two"), (second, "three")):
        log.write([line])
        time.sleep(0.002)
    assert texts(reader) == [("b", "100%s"), ("a", "two"), ("b", "three")]
    first.write(["four", "five"])
    assert texts(reader) == [("a", "four"), ("a", "five")]


def test_rotation_bounds_the_disk_and_a_follower_misses_nothing(home, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 400)
    logs.folder_of("d").mkdir(parents=True)
    logs.begin_run("d")
    log, reader, seen = logs.Log("d", "a"), logs.Reader("d"), []
    for number in range(105):
        log.write([str(number)])
        if number % 7 == 6:
            seen += [int(line.text) for line in reader.read()]
    assert seen == list(range(105))
    assert sum(path.stat().st_size for path in log.path.parent.iterdir()) <= 3 * 400


def test_a_requests_lines_are_found_by_its_id_or_by_its_answers(home):
    folder_of("team").mkdir(parents=True)
    logs.begin_run("team")
    wanted = {
        "prefill-0": "INFO [tally.py:84] id=a.1 status=200",
        "decode-0": "WARNING Computing the prompt of cmpl-a.1-0-9f8e7d6c here",
        "proxy": "warning: request a.1 is quarantined",
    }
    others = ["id=a.12 status=200", "id=a.1-2 status=200", "id=ab1 status=200", "chatcmpl-a.1x", "a.1"]
    for source, line in wanted.items():
        log = logs.Log("team", source)
        log.write([line, *others])
        log.close()
    for request in ("a.1", "cmpl-a.1"):
        assert {line.source: line.text for line in logs.Reader("team", None, request).read()} == wanted
