"""Each run has a NATS server of its own, and each test a stream and a time limit."""

import itertools
import os
import shutil
import signal

import pytest
from support import Process, Stream, check_counts

from penstock._end import End

TEST_SECONDS = 30
numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def nats():
    if not shutil.which("penstock"):
        pytest.exit("the Go commands are not on the PATH: run scripts/python test", 1)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("NATS_", "OTEL_"))]:
            patch.delenv(name)
        server = Process("penstock", "serve", "--listen", "127.0.0.1:0")
        url = server.stdout.readline().strip()
        assert url, "penstock serve printed no URL"
        patch.setenv("NATS_URL", url)
        yield url
        server.stop()


@pytest.fixture(autouse=True)
def time_limit():
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"still here after {TEST_SECONDS} s"))
    signal.alarm(TEST_SECONDS)
    yield
    signal.alarm(0)


@pytest.fixture(autouse=True)
def counts_add_up(monkeypatch):
    """Check the counts of each end that the test closes before its timeout."""
    reports, close = [], End.close

    def close_and_report(end, failure, timeout):
        close(end, failure, timeout)
        reports.append(end.report())

    monkeypatch.setattr(End, "close", close_and_report)
    yield
    for report in reports:
        check_counts(report)


@pytest.fixture
def stream():
    s = Stream(f"test.{next(numbers)}")
    yield s
    for process in s.processes:
        process.stop()
