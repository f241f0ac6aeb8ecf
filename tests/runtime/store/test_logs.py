import time

from pdctl.runtime.store import logs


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
